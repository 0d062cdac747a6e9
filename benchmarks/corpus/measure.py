"""Generates the tasks of families/, runs each in a new process, and keeps what Trident measured.

Every function there becomes a module with `@trident_task`, once as written and once with its
edit. The result is a store in which each task has run on several inputs.
"""

import ast
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from corpus.inputs import make_input

MEGABYTES = (3, 5, 8, 12, 18, 26, 36, 48)
# Runs of each task as written, and after its edit.
RUNS = (6, 4)
MODULE = """{imports}
import sys
from trident_flows import trident_task

@trident_task(name={name!r})
{source}

{function}(sys.argv[1])
"""


def generate():
    """Each task's name, kind of input, and the text of its module before and after the edit."""
    for path in sorted(Path(__file__).with_name("families").glob("*.py")):
        body = ast.parse(path.read_text()).body
        values = {
            n.targets[0].id: ast.literal_eval(n.value) for n in body if isinstance(n, ast.Assign)
        }
        for function in (node for node in body if isinstance(node, ast.FunctionDef)):
            name, source = f"{path.stem}.{function.name}", ast.unparse(function)
            old, new = values["EDITS"][function.name]
            assert old in source, f"the edit of {name} does not apply"
            parts = {"imports": _imports(body, function), "name": name, "function": function.name}
            versions = (source, source.replace(old, new))
            yield name, values["INPUT"], [MODULE.format(source=s, **parts) for s in versions]


def _imports(body, function):
    """Only those that the function uses: a library's own memory is part of the peak."""
    used = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
    return "\n".join(
        ast.unparse(node)
        for node in body
        if isinstance(node, ast.Import | ast.ImportFrom)
        and any((alias.asname or alias.name) in used for alias in node.names)
    )


def measure(folder):
    """The path of the store. A folder that has been measured is not measured again."""
    store, finished = folder / "history.db", folder / "finished"
    if finished.exists():
        return store
    folder.mkdir(parents=True, exist_ok=True)
    store.unlink(missing_ok=True)
    rng, scripts = random.Random(0), []
    for name, kind, versions in generate():
        scripts.append([])
        for number, (text, runs) in enumerate(zip(versions, RUNS, strict=True)):
            module = folder / f"{name.replace('.', '_')}_{number}.py"
            module.write_text(text)
            for size in rng.sample(MEGABYTES, runs):
                scripts[-1].append([sys.executable, module, make_input(folder, kind, size)])
    threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    environment = os.environ | threads | {"TRIDENT_DB": str(store), "PYTHONWARNINGS": "ignore"}

    def run(commands):
        for command in commands:
            subprocess.run(command, env=environment, check=True)

    with ThreadPoolExecutor(2) as pool:
        for done, _ in enumerate(pool.map(run, scripts), start=1):
            print(f"\rMeasured {done} of {len(scripts)} tasks", end="", file=sys.stderr)
    print(file=sys.stderr)
    finished.touch()
    return store
