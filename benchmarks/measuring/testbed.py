"""Several hosts on one Linux machine: network namespaces joined by rate-limited, full-duplex links.

    python benchmarks/measuring/testbed.py --hosts 2 --rate 1gbit -- python train.py

runs the command once on each host, with torchrun's variables. Without --rate the ranks share loopback, which needs
no root.
"""

from __future__ import annotations

import argparse
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from opweave import OpweaveError
from opweave.core.units import parse_bytes_per_s

_PREFIX = "opweave-testbed"
_NAMESPACE = re.compile(rf"{_PREFIX}-(?P<pid>\d+)-[0-9a-f]+-(switch|host\d+)")
_NAME_VARIABLE, _LINK_VARIABLE = "OPWEAVE_TESTBED", "OPWEAVE_TESTBED_LINK"
_SUBNET = "10.77.0"
_MOST_HOSTS = 254
_INTERFACE = "eth0"
_PORT = 29500
_TOOL_TIMEOUT_S = 20
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class LinkKind(NamedTuple):
    mtu: int
    tcp: str | None  # None is the kernel's default.
    queue_ms: int
    burst_bytes: int  # An idle link sends that much for free. A smaller burst costs more timer interrupts.


LINK_KINDS = {
    "jumbo": LinkKind(9000, "reno", 100, 2**18),
    "stock": LinkKind(1500, None, 100, 2**18),
    "strict": LinkKind(1500, None, 100, 2**12),
    "shallow": LinkKind(1500, "reno", 5, 2**15),
    "jumbo-shallow": LinkKind(9000, None, 10, 2**16),
}


class TestbedError(Exception):
    __test__ = False  # For pytest, which goes by the name.


class Testbed:
    """A context manager for hosts around a switch, or for ranks on loopback if there is no rate.

        host0: eth0 <--> port0 \\
                                bridge     (in the switch's namespace: the machine's own network is untouched)
        host1: eth0 <--> port1 /

    Both ends of each link are limited, so a host sends at the rate and receives at the rate.
    """

    __test__ = False

    def __init__(self, hosts: int, bytes_per_s: float | None = None, link: str = "jumbo") -> None:
        if not 1 <= hosts <= _MOST_HOSTS:
            raise TestbedError(f"A testbed has 1 to {_MOST_HOSTS} hosts, not {hosts}.")
        self.hosts, self._link = hosts, link
        self._initial_bytes_per_s = bytes_per_s
        self._name = "" if bytes_per_s is None else f"{_PREFIX}-{os.getpid()}-{secrets.token_hex(3)}"

    def __enter__(self) -> Testbed:
        with ExitStack() as cleanup:
            cleanup.enter_context(_on_ending_signals(_unwind))
            if self._initial_bytes_per_s is not None:
                _require_root_and_iproute2()
                _remove_namespaces(_is_abandoned)
                cleanup.callback(_remove_namespaces, lambda namespace: namespace.startswith(f"{self._name}-"))
                with _uninterrupted():
                    self._connect_hosts()
                self.set_rate(self._initial_bytes_per_s)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def set_rate(self, bytes_per_s: float) -> None:
        _limit_links(self._name, self.hosts, bytes_per_s, self._link)

    def run(self, command: Sequence[str], timeout_s: float = 1800) -> None:
        """Runs one rank on each host. The first failure, or the timeout, ends them all and raises."""
        if shutil.which(command[0]) is None:
            raise TestbedError(f"There is no command {command[0]!r}.")
        port = _PORT if self._name else _free_loopback_port()
        ranks: list[subprocess.Popen[bytes]] = []
        try:
            with _uninterrupted():
                for rank in range(self.hosts):
                    ranks.append(self._start(command, rank, port))
            _wait_for(ranks, timeout_s)
        finally:
            with _uninterrupted():
                for process in ranks:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)  # Its group holds its own children too.
                    process.wait()

    def _connect_hosts(self) -> None:
        switch, (mtu, tcp, *_) = f"{self._name}-switch", LINK_KINDS[self._link]
        _call(f"ip netns add {switch}")
        _call(f"ip -n {switch} link add name bridge mtu {mtu} up type bridge")
        for index in range(self.hosts):
            host = f"{self._name}-host{index}"
            _call(f"ip netns add {host}")
            _call(f"ip -n {switch} link add name port{index} type veth peer name {_INTERFACE} netns {host}")
            _call(f"ip -n {switch} link set port{index} mtu {mtu} master bridge up")
            _call(f"ip -n {host} address add {_SUBNET}.{index + 1}/24 dev {_INTERFACE}")
            _call(f"ip -n {host} link set {_INTERFACE} mtu {mtu} up")
            if tcp:
                _call(f"ip netns exec {host} sysctl -qw net.ipv4.tcp_congestion_control={tcp}")
            _call(f"ip -n {host} link set lo up")

    def _start(self, command: Sequence[str], rank: int, port: int) -> subprocess.Popen[bytes]:
        apart = bool(self._name)
        variables = {
            "RANK": rank,
            "WORLD_SIZE": self.hosts,
            "LOCAL_RANK": 0 if apart else rank,
            "LOCAL_WORLD_SIZE": 1 if apart else self.hosts,
            "GROUP_RANK": rank if apart else 0,
            "MASTER_ADDR": f"{_SUBNET}.1" if apart else "127.0.0.1",
            "MASTER_PORT": port,
            "GLOO_SOCKET_IFNAME": _INTERFACE if apart else "lo",
            _NAME_VARIABLE: self._name,
            _LINK_VARIABLE: self._link,
        }
        environment = {"OMP_NUM_THREADS": "1", **os.environ} | {key: str(value) for key, value in variables.items()}
        # No handler sees SIGKILL, so the kernel is asked to end the ranks with their launcher.
        die_with_launcher = ["setpriv", "--pdeathsig", "KILL"] if shutil.which("setpriv") else []
        enter_host = ["ip", "netns", "exec", f"{self._name}-host{rank}"] if apart else []
        return subprocess.Popen(
            [*enter_host, *die_with_launcher, *command],
            env=environment,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )


def set_rate_from_rank(bytes_per_s: float) -> None:
    """Changes every link of the testbed that launched this process. One rank calls it."""
    name, link = os.environ.get(_NAME_VARIABLE, ""), os.environ.get(_LINK_VARIABLE, "")
    _limit_links(name, int(os.environ.get("WORLD_SIZE", 0)), bytes_per_s, link)


def _limit_links(name: str, hosts: int, bytes_per_s: float, link: str) -> None:
    if not name:
        raise TestbedError("Loopback has no rate to change. Start the testbed with a rate.")
    kind = LINK_KINDS[link]
    bucket = f"root tbf rate {round(8 * bytes_per_s)}bit burst {kind.burst_bytes} latency {kind.queue_ms}ms"
    for index in range(hosts):
        _call(f"tc -n {name}-host{index} qdisc replace dev {_INTERFACE} {bucket}")
        _call(f"tc -n {name}-switch qdisc replace dev port{index} {bucket}")


def _wait_for(ranks: Sequence[subprocess.Popen[bytes]], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while True:
        # WNOWAIT leaves a finished rank unreaped, so that its id is still ours when its group is killed.
        ends = [os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) for process in ranks]
        for rank, end in enumerate(ends):
            if end is not None and end.si_status:
                how = "exited with status" if end.si_code == os.CLD_EXITED else "was ended by signal"
                raise TestbedError(f"Rank {rank} {how} {end.si_status}.")
        running = [rank for rank, end in enumerate(ends) if end is None]
        if not running:
            return
        if time.monotonic() > deadline:
            raise TestbedError(f"Ranks {running} were still running after {timeout_s:g} s.")
        time.sleep(0.1)


def _free_loopback_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _require_root_and_iproute2() -> None:
    if os.geteuid() != 0:
        raise TestbedError("Rate-limited links need root, to make network namespaces. Use sudo, or loopback.")
    if not (shutil.which("ip") and shutil.which("tc")):
        raise TestbedError("Rate-limited links need ip and tc on PATH. Install iproute2, or use loopback.")


def _is_abandoned(namespace: str) -> bool:
    match = _NAMESPACE.fullmatch(namespace)
    return match is not None and not os.path.exists(f"/proc/{match['pid']}")


def _remove_namespaces(is_chosen: Callable[[str], bool]) -> None:
    """A namespace takes its links and its bridge with it."""
    with _uninterrupted():
        for namespace in filter(is_chosen, _call("ip netns list").split()):
            try:
                _call(f"ip netns delete {namespace}")
            except TestbedError as error:  # The others still have to go.
                print(error, file=sys.stderr)


def _call(command: str) -> str:
    try:
        # A session of its own keeps Ctrl-C at the terminal from cutting it short.
        done = subprocess.run(
            command.split(), capture_output=True, text=True, timeout=_TOOL_TIMEOUT_S, start_new_session=True
        )
    except subprocess.TimeoutExpired:
        raise TestbedError(f"`{command}` did not finish in {_TOOL_TIMEOUT_S} s.") from None
    if done.returncode:
        raise TestbedError(f"`{command}` failed: {done.stderr.strip()}")
    return done.stdout


def _unwind(number: int) -> None:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def _on_ending_signals(handle: Callable[[int], None]) -> Iterator[None]:
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in _ENDING_SIGNALS:
                if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                    restore.callback(signal.signal, number, signal.signal(number, lambda caught, _: handle(caught)))
        yield


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds back ending signals until the block is over."""
    held: list[int] = []
    try:
        with _on_ending_signals(held.append):
            yield
    finally:
        if held:
            signal.raise_signal(held[0])


def _parse_rate(text: str) -> float:
    try:
        return parse_bytes_per_s(f"{text}/s" if text.lower().endswith("bit") else text, "the rate")
    except OpweaveError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--rate", type=_parse_rate, help="of each host in each direction: 1gbit, 125MB/s")
    parser.add_argument("--link", choices=LINK_KINDS, default="jumbo")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds until the ranks are ended")
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    try:
        with Testbed(options.hosts, options.rate, options.link) as testbed:
            testbed.run(options.command, options.timeout)
    except TestbedError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
