import shutil

import pytest

from libos.errors import Conflict
from libos.memory import gitdata, gitindex
from libos.memory.changes import touched
from tests.needs import needs_program

pytestmark = needs_program("git")
FILES = {".gitignore": "logs\n*.o\n", "a": "a\n", "src/b": "b\n"}
INIT = "git init -qb main; git add .; git commit -qm first"
COMMIT = "echo 1 >> a; git add a; git commit -qm second"
REFRESH = "touch -d '1 hour ago' a; git status -s"


@pytest.fixture(params=["clone", "worktree"])
def repo(request, box):
    box.fill(FILES)
    box.shell(INIT)
    if request.param == "worktree":
        box.shell("echo private > ../work/untracked; git worktree add -q ../linked")
        box.folder = box.folder.with_name("linked")
    return box


def test_status_changes_nothing(repo):
    assert repo.show(repo.start(), REFRESH) == ""


def test_commits_reach_the_next_command_and_the_folder(repo):
    branch = repo.run(repo.start(), COMMIT)
    branch = repo.run(branch, "git mv src lib; git commit -qm third")
    assert repo.show(branch, f"{REFRESH}; git log --format=%s") == "third\nsecond\nfirst\n"
    assert repo.shell(f"{REFRESH}; git log --format=%s") == "first\n"
    changes = repo.diff(branch)
    assert [change.path for change in changes if not change.git] == ["a", "lib/b", "src/b"]
    assert not any(change.ignored for change in changes)
    repo.apply(branch)
    assert repo.shell("git fsck; git status -s; git log --format=%s") == "third\nsecond\nfirst\n"
    repo.undo()
    assert repo.shell("git fsck; git status -s; git log --format=%s") == "first\n"


def test_the_users_own_commit_is_a_conflict(repo):
    branch = repo.run(repo.start(), COMMIT)
    repo.shell("echo > new; git add new; git commit -qm mine")
    with pytest.raises(Conflict) as caught:
        repo.apply(branch)
    assert any(map(gitdata.is_index, caught.value.paths))


def test_hooks_and_config_are_changed_under_the_paths_that_rules_name(repo):
    script = "git config a.b c; echo > $(git rev-parse --git-path hooks)/pre-commit"
    assert touched(
        repo.store, repo.folder, repo.start().tree, repo.run(repo.start(), script).tree
    ) == [
        (".git/config", "write", False),
        (".git/hooks/pre-commit", "write", False),
    ]


@pytest.mark.parametrize("repo", ["worktree"], indirect=True)
def test_a_worktree_shows_nothing_else_of_the_main_checkout_and_cannot_delete_it(repo):
    branch = repo.start()
    assert repo.show(branch, "ls -A ../work; rm .git") == ".git\n"
    assert list(repo.last.skipped) == [".git"]
    with pytest.raises(OSError, match="share"):
        branch.delete(".git")


@pytest.mark.parametrize("repo", ["worktree"], indirect=True)
def test_a_git_file_that_its_repository_does_not_know_leads_nowhere(repo):
    repo.folder = shutil.copytree(repo.folder, repo.folder.with_name("copied"))
    assert repo.show(repo.start(), "ls ..") == "copied\n"


def test_nested_repositories_and_a_submodule_stay_intact(box):
    box.fill(FILES | {"nested/a": "", "../origin/a": ""})
    box.shell(f"(cd nested; {INIT}); (cd ../origin; {INIT}); {INIT}")
    box.shell(
        "git -c protocol.file.allow=always submodule -q add ../origin sub; git commit -qm sub"
    )
    branch = box.run(box.start(), f"(cd nested; {COMMIT}); (cd sub; {COMMIT}); git commit -qam up")
    box.shell(f"(cd nested; {REFRESH}); (cd sub; {REFRESH}); {REFRESH}")
    box.apply(branch)
    check = (
        "for r in . nested sub; do (cd $r; git fsck; git status -s; git log -1 --format=%s); done"
    )
    assert box.shell(check).split() == ["up", "second", "second"]


@pytest.mark.parametrize("hash", ["sha1", "sha256"])
@pytest.mark.parametrize("version", [2, 4])
def test_only_a_refresh_leaves_what_an_index_stages(work, hash, version):
    work.fill(FILES | {f"src/{'x' * length}": "" for length in (*range(1, 10), 200)})
    work.shell(
        f"git init -q --object-format={hash}; git add .; git update-index --index-version {version}"
    )
    seen = set()
    for edit in (
        "true",
        "git add -N n",
        "git add n",
        "git update-index --chmod=+x a",
        "git rm -q --cached n",
    ):
        work.shell(f"echo > n; {edit}")
        before = (work / ".git/index").read_bytes()
        work.shell(f"touch -d '{len(seen) + 1} days ago' a; git status; git write-tree")
        after = (work / ".git/index").read_bytes()
        assert before != after and gitindex.staged(before) == gitindex.staged(after)
        seen.add(gitindex.staged(after))
    assert len(seen) == 5
    assert gitindex.staged(after[:-30]) not in seen


@pytest.mark.parametrize("hash", ["sha1", "sha256"])
@pytest.mark.parametrize("version", [2, 4])
def test_marking_an_index_and_taking_the_marks_off_agree_with_git(work, hash, version):
    names = [f"src/{'x' * length}" for length in (*range(1, 10), 200)] + ["z"]
    work.fill(FILES | dict.fromkeys(names, ""))
    work.shell(f"git init -q --object-format={hash}; git add .")
    work.shell(f"git update-index --index-version {version}")
    before, chosen = (work / ".git/index").read_bytes(), {*map(str.encode, names)}
    work.shell(f"git update-index --skip-worktree {' '.join(names)}")
    after = (work / ".git/index").read_bytes()
    assert gitindex.skipping(before, chosen.__contains__, True) == (chosen, after)
    assert gitindex.skipping(after, chosen.__contains__, False) == (chosen, before)
    assert gitindex.skipping(after, chosen.__contains__, True) == (set(), after)


def test_a_commit_that_would_revert_the_users_later_one_is_a_conflict(repo):
    branch = repo.start()
    repo.shell("echo mine >> src/b; git commit -qam mine")
    branch = repo.run(branch, "echo 1 >> a")
    with pytest.raises(Conflict, match="index"):
        repo.apply(repo.run(branch, "git commit -qam stale"))
    assert repo.apply(branch) == ["a"]
    branch = repo.start()
    repo.shell(REFRESH)
    repo.apply(repo.run(branch, "git commit -qam fresh"))
    assert repo.shell("git status -s; git show --name-only --format=%s") == "fresh\n\na\n"


def test_tracked_files_that_are_hidden_do_not_look_deleted(repo):
    repo.fill({"src/x.env": "secret", "keys/deep/k": "secret", "own.env": ""})
    repo.shell("git add .; git commit -qm more; git update-index --skip-worktree own.env")
    branch = repo.start(hide=["keys"])
    assert repo.show(branch, f"{REFRESH}; git diff") == ""
    branch = repo.run(branch, "echo 1 >> a; git stash -q; git stash pop -q; git commit -qam second")
    branch = repo.run(branch, "git checkout -- .; echo 2 >> a; git add -A; git commit -qm third")
    assert repo.show(branch, REFRESH) == ""
    assert [path for path in repo.apply(branch) if not gitdata.holds(path)] == ["a"]
    check = "git fsck --no-dangling; git status -s; git diff --name-only @~2; git ls-files -t"
    assert [line for line in repo.shell(check).splitlines() if line[0] != "H"] == ["a", "S own.env"]


@pytest.mark.parametrize("inner", ["nested", "sub"])
def test_inner_repositories_keep_hidden_files_and_the_users_commits(box, inner):
    box.fill(FILES | {f"{top}/{name}": "" for top in ("nested", "../origin") for name in "ab"})
    box.shell(f"for r in nested ../origin; do (cd $r; echo > x.env; {INIT}); done; {INIT}")
    box.shell("git -c protocol.file.allow=always submodule -q add ../origin sub")
    branch = box.start()
    assert box.show(branch, f"cd {inner}; git status -s") == ""
    assert box.show(branch, f"cd {inner}; git status -s # rename {inner}") == ""
    box.shell(f"cd {inner}; echo mine > b; git commit -qam mine")
    with pytest.raises(Conflict, match="index"):
        box.apply(box.run(branch, f"cd {inner}; echo 1 > a; git commit -qam stale"))
