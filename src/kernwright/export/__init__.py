"""Turn checked cases into something that others install or link, and that needs no Kernwright."""
