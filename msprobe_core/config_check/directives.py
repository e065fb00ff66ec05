"""What a script asks of a job scheduler, in comments such as `#SBATCH --nodes=2`."""

import re
from typing import Any

from msprobe_core.config_check.arguments import parse_flags

_DIRECTIVE = re.compile(r"#(SBATCH|PBS|BSUB|MSUB|DSUB|PJM|COBALT|(?i:flux)|\$):?\s+(-.*)")
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\S)+""")
_READ_UP_TO_A_COMMAND = ("sbatch", "pbs")
_LONG_NAMES = {
    "sbatch": "N=nodes n=ntasks c=cpus-per-task G=gpus p=partition J=job-name o=output e=error t=time A=account",
    "pbs": "N=job-name o=output e=error j=join A=account m=mail-type M=mail-user q=queue",
    "sge": "N=job-name o=output e=error j=join A=account m=mail-type M=mail-user q=queue",
    "bsub": "J=job-name o=output e=error W=time P=account u=mail-user q=queue",
}
SCHEDULERS = ("sbatch", "pbs", "sge", "bsub", "msub", "dsub", "pjm", "cobalt", "flux")


def read_directives(script: str) -> dict[str, Any]:
    """By keys such as `sbatch: nodes`."""
    given: dict[str, list[str]] = {}
    has_begun = False
    for line in map(str.strip, script.splitlines()):
        has_begun = has_begun or line[:1] not in ("", "#")
        if match := _DIRECTIVE.fullmatch(line):
            scheduler = match[1].lower().replace("$", "sge")
            if not (has_begun and scheduler in _READ_UP_TO_A_COMMAND):
                given.setdefault(scheduler, []).extend(_words(scheduler, match[2]))
    return {f"{name}: {key}": value for name, words in given.items() for key, value in parse_flags(words).items()}


def _words(scheduler: str, options: str) -> list[str]:
    """With one spelling for `-N2`, `-N 2` and `--nodes 2`, and an option for each resource of `-l a=1,b=2`."""
    long_names = dict(pair.split("=") for pair in _LONG_NAMES.get(scheduler, "").split())
    words: list[str] = []
    for quoted in _WORD.findall(options):
        word = re.sub("[\"']", "", quoted)
        if quoted.startswith("#"):
            break
        if words[-1:] == ["-l"] and "=" in word:
            words[-1:] = [f"--{resource}" for resource in re.split(r",(?=\w+=)", word)]
        elif word[:1] == "-" and word[1:2] in long_names and (len(word) == 2 or scheduler == "sbatch"):
            words += filter(None, [f"--{long_names[word[1]]}", word[2:]])
        else:
            words.append(word)
    return words
