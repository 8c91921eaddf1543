"""Replays the commits of git repositories through the gate, and holds each verdict to the truth of real runs.

    python benchmarks/replay.py --work FOLDER development     # or held-out, or names from replay.yaml
    python benchmarks/replay.py --work FOLDER --descriptions mine.yaml --git-dir path/to/.git NAME

The gate writes a baseline on a commit's first parent, and then checks the commit. A commit counts if it touches a
Python file that the model imports, and the model runs on both sides. trials.py says what the truth is.

replay.yaml describes the models. Clone each of its repositories to FOLDER/repositories/NAME, and put the packages that
it lists on PYTHONPATH. The models' code is imported and run, so replay only repositories that you trust.
"""

import argparse
import functools
import shutil
import subprocess
import sys
from pathlib import Path

import yaml
from trials import Scoreboard, Trial, add_options


def git(repository, *arguments):
    """Returns the bytes that a git command prints."""
    command = ["git", "-C", str(repository), "-c", "core.quotePath=false", *arguments]
    finished = subprocess.run(command, capture_output=True)
    if finished.returncode != 0:
        sys.exit(f"git {arguments[0]} failed in {repository}: {finished.stderr.decode(errors='replace').strip()}")
    return finished.stdout


def git_lines(repository, *arguments):
    return git(repository, *arguments).decode(errors="replace").splitlines()


def export(repository, commit, paths, folder):
    """Writes the commit's files under these paths into the folder. A path that the commit lacks is passed over."""
    present = git_lines(repository, "ls-tree", "--name-only", commit, "--", *paths)
    if present:
        archive = git(repository, "archive", commit, "--", *present)
        subprocess.run(["tar", "-x", "-C", str(folder)], input=archive, check=True)


def export_both(repository, commit, paths, wrapper, old_folder, new_folder):
    """Writes the parent and the commit into their folders, each with a copy of the wrapper if there is one."""
    for revision, folder in ((f"{commit}^", old_folder), (commit, new_folder)):
        export(repository, revision, paths, folder)
        if wrapper:
            shutil.copy(wrapper, folder)


def list_trials(name, description, repository, wrapper):
    """Returns a trial for each first-parent commit that the description selects, oldest first."""
    paths = description.get("paths", [])
    log = ["log", "--first-parent", "--min-parents=1", "--reverse", "--format=%H %s"]
    lines = git_lines(repository, *log, description.get("revisions", "HEAD"), "--", *description.get("touching", paths))
    trials = []
    for line in lines[:: description.get("every", 1)]:
        commit, _, subject = line.partition(" ")
        files = git_lines(repository, "diff-tree", "-r", "--name-only", f"{commit}^", commit)
        touched = [file for file in files if file.endswith(".py")]
        if touched:
            fill = functools.partial(export_both, repository, commit, paths, wrapper)
            depends_on = f"{paths} {wrapper.read_text() if wrapper else ''}"
            trials.append(Trial(name, commit[:10], subject[:80], description["models"], fill, touched, depends_on))
    return trials


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", metavar="NAME", help="a repository or a set in the descriptions")
    parser.add_argument("--descriptions", type=Path, default=Path(__file__).with_suffix(".yaml"))
    parser.add_argument("--git-dir", type=Path, help="the repository (default: WORK/repositories/NAME)")
    add_options(parser)
    options = parser.parse_args()

    descriptions = yaml.safe_load(options.descriptions.read_text())
    chosen = {}
    for wanted in options.names:
        found = {name: item for name, item in descriptions.items() if wanted in (name, item.get("set"))}
        if not found:
            parser.error(f"{options.descriptions} has no repository or set named {wanted}")
        chosen |= found
    repositories = {name: options.git_dir or options.work / "repositories" / name for name in chosen}
    for name, repository in repositories.items():
        if not repository.is_dir():
            parser.error(f"clone {chosen[name].get('repository', name)} to {repository}")

    scoreboard = Scoreboard(options)
    for name, description in chosen.items():
        wrapper = options.descriptions.parent / description["wrapper"] if "wrapper" in description else None
        scoreboard.run(list_trials(name, description, repositories[name], wrapper), description.get("preload", []))
    return 0 if scoreboard.report() else 1


if __name__ == "__main__":
    sys.exit(main())
