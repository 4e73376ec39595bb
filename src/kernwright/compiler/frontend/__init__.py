"""Trace a problem with symbolic dims, and write it as a graph of a few primitives."""

from kernwright.compiler.frontend.tracing import trace, trace_for_all_filters

__all__ = ["trace", "trace_for_all_filters"]
