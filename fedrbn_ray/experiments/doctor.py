"""The checks of `fedrbn doctor`, each printed as soon as it is made."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from fedrbn_ray.backends.base import Backend
from fedrbn_ray.backends.choice import open_backend
from fedrbn_ray.backends.failures import TrialError, explain
from fedrbn_ray.backends.machine import describe_machine
from fedrbn_ray.backends.self_test import MODEL, USERS, examine_node, made_up_data, timed_job
from fedrbn_ray.backends.sizing import Needs, Node, Sizing, room_for
from fedrbn_ray.config.launch import Launch
from fedrbn_ray.models.quirks import Footprint
from fedrbn_ray.utils.janitor import scratch_folder
from fedrbn_ray.utils.process_state import as_in_a_new_process
from fedrbn_ray.utils.terminal import make_console

TOLERANCE = 1e-3  # On a CPU, float32 gives 1e-5.
_ACTORS_ON_A_GPU = (1, 2, 4, 8)
_NEARLY_FASTEST = 0.95

_Line = tuple[str, bool]  # And whether all is well with it.


def examine(launch: Launch) -> bool:
    console = make_console()
    for line in _facts(describe_machine()):  # First, in case Ray cannot start.
        console.print(line)
    failed = 0
    with as_in_a_new_process(), ExitStack() as stack:
        backend = open_backend(launch, stack)
        backend.await_room()
        backend.size_attacks(Needs.of_attacks(Footprint(), tasks=1))  # Refuses if no actor fits.
        folder = stack.enter_context(scratch_folder())
        stack.enter_context(backend.running(made_up_data(), folder / "ray.log"))
        for check in (_devices(backend, launch), _actors(backend, launch)):
            for text, well in check:
                console.print(text if well else f"FAILED: {text}")
                failed += not well
    console.print(f"\n{failed} check(s) failed." if failed else "\nAll checks passed.")
    return not failed


def _facts(facts: dict[str, str]) -> list[str]:
    return [f"{name + ':':10}{text}" for name, text in facts.items()]


def _devices(backend: Backend, launch: Launch) -> Iterator[_Line]:
    yield f"\nA tiny job against float64 on the CPU, which may differ by {TOLERANCE:g}", True
    software = set()
    for name, report in backend.on_every_node(examine_node):
        if isinstance(report, TrialError):
            yield f"{name}: {report}", False
            continue
        if launch.address or len(backend.nodes) > 1:
            yield "\n  ".join([f"{name}:", *_facts(report.facts)]), True
        software.add(report.facts["Software"])
        for device, error in report.errors.items():
            if isinstance(error, str):
                yield f"{device} of {name}: {error}", False
            else:
                yield f"{device} of {name} differs by {error:.0e}", error <= TOLERANCE
    if len(software) > 1:
        yield "the nodes differ in their software, so a result may depend on where it ran", False


def _actors(backend: Backend, launch: Launch) -> Iterator[_Line]:
    yield f"\nFedRBN with {MODEL} and {USERS} users", True
    local = launch.backend == "local"
    first, speeds = None, {}
    for sizing in [backend.size_trials([])] if local else _sizings(backend.nodes):
        where = "on one GPU" if sizing.gpus_per_actor else "on the CPU"
        who = f"this process {where}" if local else f"{sizing.actors} actor(s) {where}"
        try:
            with backend.clients(sizing, [MODEL]) as clients:
                weights, speed = timed_job(clients)
        except Exception as error:
            yield f"{who}: {explain(error)}", False
            return
        bits = {name: array.tobytes() for name, array in weights.items()}
        verdict = f", with {'the same' if bits == first else 'other'} bits" if first else ""
        first = first or bits
        yield f"{who}: {speed:,.0f} images a second{verdict}", bits == first
        speeds[sizing] = speed
    best = next(each for each in speeds if speeds[each] >= _NEARLY_FASTEST * max(speeds.values()))
    if local:
        yield "The local back end has no actors, so numbers of them were not compared.", True
    elif best.gpus_per_actor:
        yield f"Best: {best.actors} actor(s) a GPU, or --gpus-per-actor {best.gpus_per_actor}", True


def _sizings(nodes: Sequence[Node]) -> list[Sizing]:
    """All with one thread an actor, which the bits depend on."""
    if cores := [node.cpus for node in nodes if node.gpus and node.cpus]:
        ways = [
            Sizing(n, min(1, int(100 * max(cores) / n) / 100), 1 / n, 1) for n in _ACTORS_ON_A_GPU
        ]
        return [each for each in ways if each.actors <= room_for(each, nodes)]
    most = min(USERS, int(sum(node.cpus for node in nodes)))
    return [Sizing(n, 1 if n <= most else 0.5, 0, 1) for n in sorted({1, 2, max(1, most)})]
