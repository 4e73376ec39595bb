"""Ray nodes in network namespaces, joined only to each other. Each lives until its input closes."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile

HEAD = "10.77.0.1"


def inside(process, *command):
    return ["nsenter", "--target", str(process.pid), "--net", *map(str, command)]


def ip(process, text):
    subprocess.run(inside(process, "ip", *text.split()), check=True)


@contextlib.contextmanager
def ray_hosts(count, settings):
    """Gives the address, the environment in which to use it, and a process on each host, the head's first."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True))
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        environment = inherited | settings | {"RAY_TMPDIR": folder, "TMPDIR": folder}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        hosts, address = [], ""
        for number in range(count):
            own = f"10.77.0.{number + 1}"
            command = ["unshare", "--net", sys.executable, __file__, own]
            cache = {"XDG_CACHE_HOME": f"{folder}/cache{number}"}
            host = subprocess.Popen(command, env=environment | cache, start_new_session=True, **pipes)
            hosts.append(stack.enter_context(host))
            assert host.stdout.readline() == "apart\n"
            if number:
                ip(hosts[0], f"link add to{number} type veth peer name lan netns {host.pid}")
                ip(hosts[0], f"link set to{number} master lan up")
            else:
                ip(host, "link add lan type bridge")
            for text in ("link set lo up", f"address add {own}/24 dev lan", "link set lan up"):
                ip(host, text)
            host.stdin.write(f"{address}\n")
            address = host.stdout.readline().strip()
            assert address.startswith(HEAD)
        yield address, environment, hosts


def serve(own):
    print("apart", flush=True)
    address = sys.stdin.readline().strip()
    try:
        from ray._private.node import Node
        from ray._private.parameter import RayParams

        # As in ray_cluster.py, this keeps Ray from asking the clouds' metadata addresses.
        assert callable(Node.start_api_server)
        Node.start_api_server = lambda *arguments, **keywords: None
        settings = RayParams(
            gcs_address=address or None,
            node_ip_address=own,
            num_cpus=1,
            num_gpus=0,
            resources={"TPU": 0},
            object_store_memory=80 << 20,
            include_dashboard=False,
            include_log_monitor=False,
            no_monitor=True,
        )
        node = Node(settings, head=not address, shutdown_at_exit=False, spawn_reaper=False)
        print(node.gcs_address, flush=True)
        sys.stdin.read()
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    serve(sys.argv[1])
