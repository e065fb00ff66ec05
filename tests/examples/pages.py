"""Run the code of a how-to page, and hold its output to what the page shows.

A page's `python` blocks are one program, and each is followed by a `text` block with what it prints. Then come the
commands of its `console` blocks, which must succeed unless `$ echo $?` shows otherwise. In shown output, `...` stands
for any text, and a number such as `4.4e-04` for one of about its size.
"""

import gc
import multiprocessing
import os
import re
import runpy
import shlex
import sys
import tempfile
from dataclasses import dataclass
from itertools import takewhile

# Each command has a process of its own. They are forked from one that has spent the seconds that these imports take.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    "deepspeed pandas peft transformers.models.llama.modeling_llama transformers.trainer".split()
    + "msprobe.pytorch msprobe_core.cli.run msprobe_core.workflow.coordinator tests.examples.pages".split()
)
MODULES = {"msprobe": "msprobe", "torchrun": "torch.distributed.run", "pytest": "pytest"}
ERROR = re.compile(r"\d\.\d+e[-+]\d\d")


@dataclass
class Command:
    line: str
    shown: str
    status: int = 0


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)


def commands(page):
    found = []
    for part in re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.MULTILINE)[1:]:
        line, _, shown = part.partition("\n")
        if line == "echo $?":
            found[-1].status = int(shown)
        else:
            found.append(Command(line, shown))
    return found


def run(line, folder):
    """The command's exit status, and all that it printed."""
    with tempfile.NamedTemporaryFile("r") as log:
        process = PROCESSES.Process(
            target=_main, args=(shlex.split(line, comments=True), folder, dict(os.environ), log.name)
        )
        process.start()
        process.join(200)
        process.kill()
        return process.exitcode, log.read()


def _main(words, folder, environment, log):
    gc.freeze()  # collecting would copy the parent's memory, page by page
    os.chdir(folder)
    multiprocessing.set_start_method(None, force=True)
    settings = dict(word.split("=", 1) for word in takewhile(lambda word: "=" in word, words))
    os.environ.update(environment | settings)
    sys.path[:0] = filter(None, (str(folder), settings.get("PYTHONPATH")))
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    program, *arguments = words[len(settings) :]
    if program == "python":
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
    else:
        sys.argv = [program, *arguments]
        runpy.run_module(MODULES[program], run_name="__main__", alter_sys=True)


def assert_shows(output, shown):
    """Each shown line is in the output, in this order."""
    lines = iter(output.splitlines())
    for expected in filter(str.strip, shown.splitlines()):
        assert expected.strip() == "..." or any(_is_like(line, expected) for line in lines), f"{expected}\n\n{output}"


def _is_like(line, expected):
    line, expected = (" ".join(text.split()) for text in (line, expected))
    pieces = (f"({ERROR.pattern})".join(map(re.escape, ERROR.split(part))) for part in expected.split("..."))
    match = re.fullmatch(".*".join(pieces), line)
    return match and all(
        abs(float(found) - float(number)) <= 0.7 * max(float(found), float(number))
        for found, number in zip(match.groups(), ERROR.findall(expected))
    )
