"""Machines that share a PostgreSQL store, each with a home of its own. None of this needs Ray."""

import asyncio
import os
import shutil

import pytest

import libos
from libos import limits
from libos.documents import Document
from libos.kernel import images, lifecycle
from libos.memory.private import pinned
from tests.cluster.conftest import until
from tests.needs import needs_bubblewrap

pytestmark = pytest.mark.slow
FILES = [{"op": "fs.read"}, {"op": "fs.write"}, {"op": "exec"}]
LOOSE = "0" * 64


@pytest.fixture
def here(postgres, monkeypatch):
    monkeypatch.setenv("LIBOS_DATABASE_URL", postgres.url(os.urandom(6).hex()))
    monkeypatch.setattr(limits, "GC_WAIT_SECONDS", 0.1)
    with libos.Kernel() as kernel:
        kernel.attach("old").close()
        yield kernel


@pytest.fixture
def there(here, tmp_path):
    with libos.Kernel(home=shutil.copytree(here.home, tmp_path / "there")) as kernel:
        yield kernel


def test_gc_and_erasure_wait_for_another_machines_pin(here, there):
    store = here._journal().store
    with pinned(store):
        store.put_blobs({LOOSE: b"not on record yet"})
        for _ in ("as it was taken", "and once it has connected again"):
            for refused in (there.gc, lambda: there.erase("old", yes=True)):
                with pytest.raises(libos.LibosError, match="still being written"):
                    refused()
            store.close()
            assert not store.missing_blobs([LOOSE])
        here.attach("new").close()
    assert there.gc().blobs == 1


def test_a_pin_that_was_lost_with_its_connection_lets_nothing_on_record(here, there, tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / "file").write_text("text")
    store = here._journal().store
    write = here._journal().write

    def cut_off(*job):
        with store.lock:
            store.close()
            assert there.gc().blobs
        return write(*job)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(libos.StoreError, match="cut off"):
        patch.setattr(here._journal(), "write", cut_off)
        here.start({"command": "true", "grants": FILES}, workspace=work)
    here.start({"command": "true", "grants": FILES}, workspace=work)
    assert len(here.ps()) == 1
    here.verify()


@needs_bubblewrap
async def test_a_command_whose_changes_were_collected_holds_up_nothing(here, there, tmp_path):
    from libos.kernel.primitives.exec import ExecCall

    (work := tmp_path / "work").mkdir()
    collect = ExecCall._collect

    def cut_off(*arguments):
        collect(*arguments)
        with (store := here._journal().store).lock:
            store.close()
            assert there.gc().blobs

    proc = here.attach("maker", grants=FILES, workspace=work)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(libos.StoreError, match="cut off"):
        patch.setattr(ExecCall, "_collect", cut_off)
        await proc.exec("echo made > made")
    here.attach("next").close()
    assert not here.show("maker").changed
    here.verify()


@needs_bubblewrap
async def test_caches_notice_another_machines_collection(here, there, tmp_path):
    (work := tmp_path / "work").mkdir()
    for name in range(20):
        (work / str(name)).write_text("old")
    async with here.attach("once", grants=FILES, workspace=work) as proc:
        await proc.exec("true")
    assert there.erase("once", yes=True).done
    (work / "0").write_text("new")
    with libos.Kernel() as again:
        async with again.attach("twice", grants=FILES, workspace=work) as proc:
            assert (await proc.exec("cat 0 1")).stdout == "newold"
        again.gc()
        again.verify()


async def test_a_waiting_run_stops_once_its_process_is_taken_from_it(here, there, monkeypatch):
    proc = here.attach("waiter")
    waiting = asyncio.ensure_future(proc.recv())
    while not there.show("waiter").waits_for:
        await asyncio.sleep(0.01)
    journal = there._journal()
    monkeypatch.setattr(journal.owners, "alive", lambda _: False)
    journal.write(lambda _: lifecycle.bury(journal, journal.state(proc.pid)))
    with pytest.raises(libos.Stopped):
        await asyncio.wait_for(waiting, 10)


def test_a_node_says_what_it_lacks_and_serves_its_drivers_tenant(
    here, postgres, tmp_path, monkeypatch
):
    import logging

    from libos.cluster.actor import NodeKernel

    store, said = here._journal().store, []
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log := logging.getLogger("libos"), name, getattr(log, name))
    monkeypatch.setattr(limits, "NODE_RETRY_SECONDS", 0.05)
    monkeypatch.setenv("LIBOS_HOME", str(tmp_path))
    monkeypatch.delenv("LIBOS_DATABASE_URL")
    node = NodeKernel("n", {}, here.place.url.partition("store=")[2], store.home.name)

    def hears(text):
        until(lambda: said.extend(line for _, line, _ in node.news()) or text in "".join(said), 20)

    try:
        hears("Set LIBOS_DATABASE_URL")
        monkeypatch.setenv("LIBOS_DATABASE_URL", postgres.url("other") + "&password=hunter2")
        hears("Copy it from another machine")
        shutil.copy(store.home / "key", tmp_path / "stores" / store.home.name)
        hears("It serves.")
        until(here.is_served)
    finally:
        assert node.stop()
    assert "hunter2" not in "".join(said) and not here.is_served()


@pytest.mark.parametrize("address", ["local", "auto", "ray://127.0.0.1:10001", "127.0.0.1", ""])
def test_an_address_that_is_no_head_node_starts_nothing(here, address):
    from libos.cluster import driver

    with pytest.raises(libos.BadInput, match="HOST:PORT"):
        driver.serve(here, address, bool)


@pytest.mark.parametrize("given", ["[GPU]", "{GPU: 0}", "{GPU: one}", "{GPU: .nan}", "{GPU: true}"])
def test_resources_are_amounts_by_name(given):
    with pytest.raises(libos.BadInput, match="resources"):
        images.parse(Document(f"command: x\nresources: {given}", "image"))
