"""Two Ray nodes and one PostgreSQL. One test, since parallel workers would each start a cluster."""

import json
import os
import shutil
import signal
import time
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

import libos
from tests.audit.test_postgres import Cutter
from tests.cluster.conftest import until
from tests.needs import needs_bubblewrap
from tests.test_docs import blocks, shell

pytestmark = [pytest.mark.slow, pytest.mark.sqlite, needs_bubblewrap]  # it has its own server
FAMILIES, LIMIT = {"over": 66, "budget": 67, "uses": 67}, 200  # each family asks for a third more


def image(folder, name, program, *tools, **keys):
    keys |= {"program": f"agents.py:{program}", "tools": [f"agents.py:{it}" for it in tools]}
    (path := folder / f"{name}.yaml").write_text(json.dumps(keys))
    return path


def start(kernel, path, goal="", workspace=None):
    return kernel.start(path, goal, workspace=workspace or path.parent, detach=True)


def result(kernel, pid):
    until(lambda: kernel.show(pid).state in ("done", "failed", "paused"))
    assert (report := kernel.show(pid)).state == "done", report.error
    return report.result


def lines(file):
    return [line.split() for line in file.read_text().splitlines()] if file.exists() else []


def resources_place_processes_and_their_children(cluster, kernel, folder):
    image(folder, "child", "locate", "where", resources={"second": 1})
    grants = [{"op": "spawn"}, {"op": "tool"}]
    parent = image(folder, "parent", "parent", "where", resources={"first": 1}, grants=grants)
    one = image(folder, "occupant", "occupant", "occupy", resources={"second": 1})
    parents = [start(kernel, parent) for _ in range(4)]
    assert [result(kernel, pid) for pid in parents] == [["first", "second"]] * 4
    for pid in [start(kernel, one) for _ in range(5)]:
        result(kernel, pid)
    signs = [sign for (sign,) in lines(folder / "held")]
    assert max(signs[:n].count("+") - signs[:n].count("-") for n in range(10)) == 2


def what_no_node_can_run_says_why_and_waits(cluster, kernel, folder):
    from libos.cluster import nodes

    (folder / "policy.yaml").write_text("default: permit")
    (folder / "gone.py").write_text("async def main(proc, goal): return 7")
    (folder / "code.yaml").write_text("program: gone.py:main")
    boxed = {"grants": [{"op": "exec"}], "sandbox": {"image": "localhost/libos-absent"}}
    for name in cluster.leaders:
        nodes.drain(kernel._journal().store, name, True)
    pids = {
        "resources": start(kernel, image(folder, "big", "locate", resources={"GPU": 1})),
        "policy": start(kernel, image(folder, "ruled", "locate", "where", policy="policy.yaml")),
        "code": start(kernel, folder / "code.yaml"),
        "sandbox": start(kernel, image(folder, "boxed", "locate", **boxed)),
    }
    for name in ("policy.yaml", "gone.py"):
        (folder / name).rename(folder / f"{name}.away")
    for name in cluster.leaders:
        nodes.drain(kernel._journal().store, name, False)
    for what, pid in pids.items():
        lacks = until(lambda pid=pid: len(it := kernel.show(pid).unplaced) == 2 and it)
        assert all(f"its {what}" in lacks[name] for name in cluster.leaders)
        assert kernel.show(pid).state == "ready"
    assert "second lacks its resources" in cluster.agentctl("show", pids["resources"])
    for name in ("policy.yaml", "gone.py"):
        (folder / f"{name}.away").rename(folder / name)
    assert result(kernel, pids["code"]) == 7 and result(kernel, pids["policy"]) in cluster.leaders
    kernel.kill(pids["resources"]), kernel.kill(pids["sandbox"])


def a_drained_nodes_process_moves_with_its_files(cluster, kernel, folder):
    (work := folder / "work").mkdir()
    for name, text in {"given": "given ", "live": "", ".gitignore": "live"}.items():
        (work / name).write_text(text)
    (folder / "policy.yaml").write_text(
        "default: permit\nrules: [{id: ask, effect: defer, op: fs.read, target: made}]"
    )
    grants = [{"op": op} for op in ("tool", "exec", "fs.read", "fs.write")]
    path = image(folder, "writer", "writer", "where", grants=grants, policy="policy.yaml")
    pid = start(kernel, path, workspace=work)
    until(lambda: kernel.show(pid).waits_for == ["mail"])
    was = kernel.log(pid)[0].result
    [other] = cluster.leaders.keys() - {was}
    assert f"{was} is drained" in cluster.agentctl("cluster", "drain", was)
    assert [was, "drained", "0"] in [
        line.split()[:3] for line in cluster.agentctl("cluster", "nodes").splitlines()
    ]
    shutil.rmtree(work)  # as on a machine that never had it
    kernel.resume_detached(fork := kernel.fork(pid, live=True))
    for each in (pid, fork):
        kernel.send(each, each)
    for each in (pid, fork):
        kernel.approve(until(partial(kernel.approvals, each))[0].id)
        assert result(kernel, each) == [was, other, each, f"given {was}given\nnotes\n", "made\n"]
    cluster.agentctl("cluster", "drain", was, "--undo")
    assert "There are: first, second" in cluster.agentctl("cluster", "drain", "third", status=2)


def the_manuals_example_runs(cluster, kernel, folder):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in cluster.variables.items():
            patch.setenv(name, value)
        said = shell(blocks("docs/operations.md", "sh")[1], folder)
    assert "hello from second" in said and "first serves again" in said


def crowd_survives(fault, cluster, kernel, folder):
    """200 agents, in three families that each share one limit. Some calls are open at the fault."""
    over = {"max": LIMIT, "per": "1h", "scope": "tree"}
    rule = {"id": "cap", "effect": "deny", "op": "tool", "over": over}
    (folder / "policy.yaml").write_text(json.dumps({"default": "permit", "rules": [rule]}))
    image(folder, "payer", "payer", "pay")
    spawn, tool = {"op": "spawn"}, {"op": "tool"}
    keys = {
        "over": {"grants": [spawn, tool], "policy": "policy.yaml"},
        "budget": {"grants": [spawn, tool], "budget": {"calls": LIMIT + FAMILIES["budget"]}},
        "uses": {"grants": [spawn, tool | {"uses": LIMIT}]},
    }
    tops = {
        name: start(kernel, image(folder, name, "family", **keys[name]), str(size))
        for name, size in FAMILIES.items()
    }
    family = {}
    for name, top in tops.items():
        result(kernel, top)
        family |= dict.fromkeys(kernel.show(top).children, name)
    assert len(family) == 200
    journal = kernel._journal()
    journal.write(lambda _: [tell(journal, pid) for pid in family])
    until(lambda: len({it[3] for it in lines(folder / "effects")}) == 2)
    until(lambda: any(step.outcome == "running" for step in owned_by_second(kernel)))
    assert len(lines(folder / "effects")) < 3 * LIMIT
    with fault(cluster, kernel):
        (folder / "struck").touch()
    unknown = Counter()

    def settled():
        for request in kernel.approvals():
            key = [request.pid, str(request.args["n"])]
            landed = [it[2] for it in lines(folder / "effects") if it[:2] == key]
            with suppress(libos.BadInput):  # its outcome has come after all
                kernel.resolve(request.id, *(["done", landed[0]] if landed else ["retry"]))
                unknown[family[request.pid]] += 1
        return not family.keys() & {it.pid for it in kernel.ps()}

    until(settled)
    assert {it.state for it in kernel.ps(all=True) if it.pid in family} == {"done"}
    steps = [step for pid in family for step in kernel.log(pid) if step.op == "tool"]
    paid = [[it.args["pid"], str(it.args["n"]), it.result] for it in steps if it.outcome == "ok"]
    effects = lines(folder / "effects")
    assert len({(pid, n) for pid, n, *_ in effects}) == len(effects), "an effect was repeated"
    assert sorted(it[:3] for it in effects) == sorted(paid), "an effect is not on record"
    assert {*map(tuple, lines(folder / "receipts"))} == {*map(tuple, paid)}, "a result changed"
    spent = Counter(family[pid] for pid, *_ in effects)
    assert all(LIMIT - unknown[name] <= spent[name] <= LIMIT for name in FAMILIES), spent
    assert len(steps) == 800
    return unknown.total()


def tell(journal, pid):
    from libos.audit.values import freeze
    from libos.kernel import trees

    trees.deliver(journal, journal.state(pid), {}, freeze({"value": "go", "by": "test"}))


def owned_by_second(kernel):
    sql = "SELECT pid FROM processes JOIN nodes USING (owner) WHERE nodes.name = 'second'"
    for (pid,) in kernel._journal().store.query(sql):
        yield from (step for step in kernel.log(pid) if step.args.get("slow"))


@contextmanager
def dropped_commits(delivered, cluster, kernel):
    """The server's socket moves aside, and one that cuts connections takes its place."""
    folder, socket = cluster.postgres.folder, ".s.PGSQL.5432"
    (aside := folder / f"aside-{delivered}").mkdir()
    (folder / socket).rename(aside / socket)
    cutter = Cutter(SimpleNamespace(folder=aside), folder, 3, delivered)
    others = "FROM pg_stat_activity WHERE application_name = 'libos' AND pid != pg_backend_pid()"
    kernel._journal().store.query(f"SELECT pg_terminate_backend(pid) {others}")
    yield
    until(lambda: cutter.cuts >= 2)
    (aside / socket).rename(folder / socket)  # those that are connected through it stay so
    cutter.close()


@contextmanager
def restart(cluster, kernel):
    cluster.postgres.stop()
    yield
    time.sleep(0.5)
    cluster.postgres._options = f"-k {cluster.postgres.folder} -h ''"
    cluster.postgres.start()


@contextmanager
def freeze(cluster, kernel):
    cluster.signal("second", signal.SIGSTOP)
    try:
        yield
        until(kernel.approvals)  # its open calls are in doubt
        until(lambda: not [*owned_by_second(kernel)])
    finally:
        cluster.signal("second", signal.SIGCONT)
    # Those calls now land. Nobody may say `retry` of them before that.
    until(lambda: "second" in cluster.nodes(kernel) and not kernel.approvals())


@contextmanager
def kill(cluster, kernel):
    cluster.signal("second", signal.SIGKILL)
    yield


def nothing_is_exposed(cluster):
    net = Path(f"/proc/{cluster.pid}/net")
    sockets = [it for name in ("tcp", "tcp6") if (net / name).exists() for it in lines(net / name)]
    listening = {it[1].partition(":")[0] for it in sockets if it[3] == "0A"}
    assert listening and all(address.endswith("0100007F") for address in listening)
    names, counts = lines(net / "snmp")[:2]
    assert counts[names.index("OutNoRoutes")] == "0", "something tried to leave the machine"
    seed = json.loads(next(cluster.folder.glob("home/stores/*/key")).read_text())["seed"]
    logs = [it.read_bytes() for it in cluster.folder.glob("ray/session_2*/logs/**/*.*")]
    assert len(logs) > 5
    for secret in (seed, "postgresql://", "payer"):
        assert not any(secret.encode() in text for text in logs)


@pytest.mark.timeout(600)
def test_a_cluster_of_two_nodes(cluster, tmp_path):
    def stage(check, *first):
        (folder := tmp_path / os.urandom(4).hex()).mkdir()
        shutil.copy(Path(__file__).with_name("agents.py"), folder)
        return check(*first, cluster, kernel, folder)

    with cluster.kernel() as kernel:
        stage(the_manuals_example_runs)
        stage(resources_place_processes_and_their_children)
        stage(what_no_node_can_run_says_why_and_waits)
        stage(a_drained_nodes_process_moves_with_its_files)
        for delivered in (True, False):
            assert stage(crowd_survives, partial(dropped_commits, delivered)) == 0
        stage(crowd_survives, restart)
        stage(crowd_survives, freeze)
        assert stage(crowd_survives, kill) > 0
        kernel.verify()
    nothing_is_exposed(cluster)
