"""Launch scripts and configuration files. Bash itself says what a job would be given."""

import random
import re
import subprocess
from pathlib import Path

import pytest

from msprobe_core.cli import main
from msprobe_core.config_check import comparison
from msprobe_core.config_check import pack as packs
from msprobe_core.config_check.scripts import read_settings
from msprobe_core.config_check.shell.commands import commands_of


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(packs, "installed_packages", lambda: "torch=2.10\n")
    # Only the verdict is needed here; test_packs.py reads the files.
    monkeypatch.setattr(comparison, "write_xlsx", lambda *args, **kwargs: None)
    monkeypatch.setattr(packs.Pack, "unpack", lambda self, folder: None)


def save(folder, files):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text + "\n")


def given_by_bash(folder):
    """The arguments of each call of `python`, which is a function here."""
    Path("stub.sh").write_text("exec 9>&1; python() { printf '%s\\0' \"$@\" >&9; printf '\\1' >&9; }\n")
    environment = {"BASH_ENV": str(Path("stub.sh").absolute()), "PATH": "/usr/bin:/bin"}
    done = subprocess.run(["bash", "train.sh"], cwd=folder, env=environment, capture_output=True, text=True)
    return [call.split("\0")[:-1] for call in done.stdout.split("\1")[:-1]]


def given_by_us(folder):
    script = Path(folder, "train.sh")
    return [command.words[1:] for command in commands_of(script.read_text(), script, {}) if "python" in command.words]


def pack(folder, files):
    save(folder, files)
    packed = [Path(folder, name) for name in files if name != "env.sh"]
    packs.add_members(Path(f"{folder}.zip"), packs.static_members(packed), is_stale=lambda name: True)
    return Path(f"{folder}.zip")


def compared(bench, cmp):
    return comparison.compare_packs(pack("bench", bench), pack("cmp", cmp), Path("out"))


def both(files, first, second):
    """`§` in the files is `first`, then `second`."""
    files = {"train.sh": files} if isinstance(files, str) else files
    return compared(*({name: text.replace("§", value) for name, text in files.items()} for value in (first, second)))


ENV = "WARMUP=20\nlayers() { echo $(( $1 * 2 )); }"
RESOLVED = [
    'A=1 B="x  $A \\" y" C=; python "$B" $B "$C" $C a\\ b \'$A\' "\'$A\'" $\'a\\tb\' "$A $A" ""',
    'A=1; python 中文 "$A"x$A$A.d $A-$A/c',
    'A=(a \'b c\' k=$((2*(3+1))) # it\'s\n z); A+=(d); A[1]=e; python "${A[@]}" ${#A[@]} ${A[2]} "${A[*]}" ${A[@]:1:2}',
    'E=(); declare -A m=([a]=1 [b]="2 3"); k=b; python "${E[@]}" "${m[$k]}" ${m[a]} ${#k} x',
    "P=/a/b.tar.gz; python ${P%.*} ${P%%.*} ${P#*/} ${P##*/} ${P/a/c} ${P//./_} ${P^^} ${P:1:3} ${P: -2}",
    'S=1; N=; python ${U:-3e-4} ${U:-"a b"} ${U:-a b} ${N-x} ${N:-y} ${S:+--on $S} ${N:+no}',
    "python ${U:-${V:-$((1+2))}} ${W:=4} $W $((1<<4|1)) $[W+1] $((010+0x10+10#08))",
    "a=7; b=a+1; python $((b*2)) $(($b*2)) $((-a/2)) $((-a%3)) $((2**3**2)) $((a>1?4:5))",
    "i=0; ((i++)); ((i+=2)); let i=i*2; declare -i n=i+1; n+=2; python $i $n $(expr $i \\* 2) {1..3} a{b,c}",
    'A=1; B=; if [ $A = 1 -a -z "$B" ]; then X=1; elif true; then X=2; else X=3; fi; python $X',
    'A=xy; [[ $A == x* && ! $A == "x*" ]] && X=1 || X=2; test $A != xy || Y=3; (( 2 > 3 )) && Y=4; python $X $Y',
    "for m in 7b 13b 70b; do case $m in 7b|8b) h=1;; 1*) h=2;& 2*) h=${h}0;; *) h=3;; esac; python $h; done",
    'for ((i=0;i<5;i++)); do [ $i = 1 ] && continue; [ $i -ge 3 ] && break; L+=" $i"; done; python $L',
    "n=0; while [ $n -lt 3 ]; do n=$((n+1)); done; for s in $(seq 2); do python $n $s; done",
    'X=1; f() { local X=$1; shift; python $X "$@" $#; return; X=9; }; f 2 "a b" c; python $X; (X=5); python $X',
    "set -eu -o pipefail; set -- --lr 2 x\n"
    "while [ $# -gt 0 ]; do case $1 in --lr) L=$2; shift 2;; *) shift;; esac; done; python $L",
    'D="$(cd -- "$(dirname "${BASH_SOURCE[0]}")" && pwd)"; source "$D/env.sh"; python $WARMUP $(layers 3) `layers 1`',
    ". ./env.sh; CMD=\"python --a 'x y' $WARMUP\"; eval $CMD",
    '. env.sh; A="\n --a 1 \\\n --b ${WARMUP}\n"; python $A \\\n --c 1\\\n2',
    "A=1 B=2\npython $B\nC=3 D=4 # both stay\nif true; then python $D; fi\nE=5 F=6\n\nfor x in 1; do python $F; done",
    "A=(1 2 3); unset 'A[0]'; A[9]=5; A[7]=4; M=1; [[ M -eq 1 && ! 1.5 =~ ^1([.]0+)?$ ]] && python ${A[@]} ${A[-1]}",
    "python a > /dev/null --lr 1 2>&1 | cat; X=1 python b && python c > /dev/null; exit 0; python never",
]


@pytest.mark.parametrize("script", RESOLVED)
def test_a_script_is_read_as_bash_reads_it(script):
    save("run", {"train.sh": script, "env.sh": ENV})
    assert given_by_us("run") == given_by_bash("run") != []


def test_arithmetic_is_that_of_bash():
    rng = random.Random(0)
    signs = "+ - * / % << >> < <= == != & | ^ && ||".split()

    def expression(depth):
        if not depth:
            return rng.choice(["a", "$a", "${b}", "-b", "!a", "3", "12"])
        sign = rng.choice(signs)
        right = "3" if sign in ("/", "%", "<<", ">>") else expression(depth - 1)
        return rng.choice(["{}", "({})", "{} ? a : b"]).format(f"{expression(depth - 1)} {sign} {right}")

    save("run", {"train.sh": "a=7 b=2\n" + "\n".join(f"python $(( {expression(2)} ))" for _ in range(200))})
    assert given_by_us("run") == given_by_bash("run")


MUTATED = """source ./env.sh
SIZE=7 MBS=2 EOS_TOKEN_ID=11
LR=${LR:-3}
if [ $SIZE -gt 6 ]; then TP=4; elif [ $SIZE = 1 ]; then TP=8; else TP=1; fi
if [ -d /no/such/folder ]; then RESUME="--load 5"; else RESUME="--seed 6"; fi
case $(echo $TP | tr 1-9 a-i) in d) PP=2 ;; *) PP=3 ;; esac
MODEL=(model.layers=$(layers 6) model.batch=$((MBS * (TP + 1))) rollout.temperature=1 --eos $EOS_TOKEN_ID)
for extra in 1 2; do MODEL+=(--data part$extra); done
echo 1 2 | while read first second; do python prepare.py --shards $second; done
total=0
for step in $(echo 3 | awk '{print $1 + 1}'); do total=$((total + step)); done
start() { local decay=$1; shift; python train.py first "$@" --wd $decay -m 9 --lr $LR --lr $WARMUP; }
start 1 "${MODEL[@]}" --pp $PP --total $total $RESUME --betas 8 9 --name "run $(echo $SIZE | rev)" """


def test_a_change_of_any_token_that_reaches_the_command_is_found():
    rng, files = random.Random(0), {"train.sh": MUTATED, "env.sh": ENV}
    bench = pack("original", files)
    original, reached = given_by_bash("original"), 0
    # The names of programs stay, so that bash starts no other one.
    tokens = r"\d+|(?<=\$)\w+|(?<=--)\w+|\w+(?==)|-gt|first|part| [*+] "
    places = [(name, match) for name, text in files.items() for match in re.finditer(tokens, text)]
    for name, match in places:
        token = match[0]
        other = {"-gt": "-lt", " * ": " + ", " + ": " - "}.get(token, f"{token}x")
        other = str(int(token) + rng.randint(1, 3)) if token.isdecimal() else other
        changed = files | {name: files[name][: match.start()] + other + files[name][match.end() :]}
        save("changed", changed)
        if given_by_bash("changed") != original:
            reached += 1
            assert not comparison.compare_packs(bench, pack("changed", changed), Path("out")).is_clear, changed[name]
    assert reached > 70


@pytest.mark.parametrize(
    ("files", "first", "second", "line"),
    [
        ({"actor.yaml": "lr: §", "critic.yaml": "lr: 0.5"}, "0.1", "0.2", "actor.yaml: lr is 0.1 in bench and 0.2"),
        ({"a/run.yaml": "lr: §", "b/run.yaml": "lr: 0.5"}, "0.1", "0.2", "a.run.yaml: lr is 0.1"),
        ({"run.yaml": "lr: §", "train.sh": "python train.py --lr 1"}, "0.1", "0.2", "run.yaml: lr is 0.1"),
        ("EOS_TOKEN_ID=§\npython train.py --eos $EOS_TOKEN_ID", "2", "0", "eos is 2 in bench and 0 in cmp"),
        ("B=§\nif [ $B = 1 ]; then LR=1e-4; else LR=3e-4; fi\npython t.py --lr $LR", "1", "0", "lr is 1e-4 in bench"),
        ("MBS=§\nGBS=$((MBS * 8))\npython train.py --batch $GBS", "2", "4", "batch is 16 in bench and 32 in cmp"),
        ({"train.sh": "source env.sh\npython t.py --lr $LR", "env.sh": "LR=§"}, "1", "2", "lr is 1 in bench and 2"),
        ("A=(\n n=$((2 * (1 + 1)))\n temperature=§\n)\npython -m t ${A[@]}", "1", "2", "temperature is 1 in bench"),
        ('D="$(cd -- "$(dirname "$0")" && pwd)"\npython "$D/t.py" --lr §', "1", "2", "lr is 1 in bench and 2"),
        ({"lora.yaml": "r: 8\nmodules_to_save: §"}, "[lm_head]", "[]", "modules_to_save is [lm_head] in bench and []"),
        ("python train.py --log-scale § --profile large", "1", "2", "log-scale is 1"),
        ("python train.py --profile §", "large", "small", "profile is large"),
        ("python train.py --lr 0.1 -m §", "0.9", "0.5", "m is 0.9 in bench and 0.5 in cmp"),
        ("python train.py § --lr 0.1", "small", "large", "(positional) is [small] in bench and [large] in cmp"),
        ("python train.py --data § --data 3", "1", "2", "data (earlier) is [1] in bench and [2] in cmp"),
        ("python train.py §", "--bias --no-bias", "--no-bias --bias", "bias (order)"),
        ("python § --lr 1", "train.py", "other.py", "(program) is"),
        ("export SCALE=§\npython train.py", "1", "2", "export SCALE is 1 in bench and 2 in cmp"),
        ("CUDA_VISIBLE_DEVICES=§ python train.py", "0,1", "0", "export CUDA_VISIBLE_DEVICES is 0,1"),
        ("python prepare.py --seed §\ntorchrun train.py --lr 1", "1", "2", "python: seed is 1"),
        ("sed -i s/a/§/ run.yaml\npython train.py", "b", "c", "sed: i is"),
        ('cat > ds.json <<END\n{"stage": §}\nEND\npython train.py', "2", "3", "write: (arguments)"),
        ("python - <<END\ntrain(§)\nEND", "2", "3", "(input) is"),
        ("source /no/such/§.sh\npython train.py", "a", "b", "source: (arguments)"),
        ("python train.py --seed $(date +§)", "%s", "%N", "seed is <text:"),
        ("python train.py --data $§", "FIRST", "SECOND", "data is <unset:$FIRST> in bench and <unset:$SECOND>"),
        ("f() { if [ -f x ]; then A=§; return; fi; A=3; }; f; python t.py --a $A", "1", "2", "return: "),
        ("A=$((10#§))\npython train.py --a $A", "1", "2", "a is"),
        ("[ ${A:-x} y z ] ]] && A=§\nif then\npython train.py --a 1", "1", "2", "unparsed: "),
        ({"train.sh": "bash env.sh §", "env.sh": "python t.py --lr $1"}, "1", "2", "lr is 1 in bench and 2 in cmp"),
        ("python train.py --save /a §", "small", "large", "save is"),
        ("python train.py --use-wandb §", "small", "large", "use-wandb is small"),
        ("declare -n R=A; A=§; python train.py --a $R", "1", "2", "unparsed: "),
        ("if [ -d x ]; then f() { A=1; }; else f() { A=§; }; fi; f; python t.py --a $A", "1", "2", "unparsed: "),
        ("source /no/such.sh || A=§; python train.py --a $A", "1", "2", "a is"),
        ("echo § > a.log; python train.py --a $(cat a.log)", "1", "2", "a is"),
        ("cd /no/such || A=§; python train.py --a $A", "1", "2", "a is"),
        ("#!/bin/bash\n\n#SBATCH --nodes=§\nsrun python train.py", "2", "4", "sbatch: nodes is 2 in bench and 4"),
        ("#SBATCH -J a -N§ # it's small\npython train.py", "2", "4", "sbatch: nodes is 2 in bench and 4"),
        ("#PBS -l walltime=1:00:00,nodes=§\npython train.py", "2", "4", "pbs: nodes is 2 in bench and 4"),
        ("#BSUB -n §\npython train.py", "2", "4", "bsub: n is 2 in bench and 4"),
        ("#$ -l gpu=§\npython train.py", "2", "4", "sge: gpu is 2 in bench and 4"),
        ("python train.py --time § -ualice", "2", "4", "time is 2 in bench and 4"),
        ("python train.py -u§", "alice", "carol", "is True in bench"),
        ({"run.yaml": "noise:\n  level: §"}, "1", "2", "noise.level is 1"),
        ("swift sft --lr §", "1", "2", "lr is 1 in bench and 2 in cmp"),
        ({"model.yaml": "§:\n  freeze: true"}, "vision", "text", "vision.freeze is True in bench and text.freeze"),
        ({"data.yaml": 'template: "§"'}, "Answer: ", "Answer:", "template is"),
        ({"data.yaml": 'stop: "§"'}, "end ", "end", "stop is 'end ' in bench and end in cmp"),
        ({"data.yaml": "stages: §"}, "[[1, 2], [3, 4, 5]]", "[[1, 2, 3], [4, 5]]", "stages is"),
    ],
)
def test_a_difference_is_named(files, first, second, line):
    verdict = both(files, first, second)
    assert verdict.outcome == "diverged" and line in str(verdict)


@pytest.mark.parametrize(
    ("files", "first", "second"),
    [
        ({"optimizer.yaml": "groups:\n- §"}, "{lr: 1, wd: 0}", "{wd: 0, lr: 1}"),
        ("python train.py §", "--lr 1e-4 --log-interval 1 --save /a", "--save=/b --lr 0.0001"),
        ("§ train.py", "python3 -u -m torch.distributed.run", "nohup torchrun"),
        ("python train.py files=§", "[a/b,c/d]", "\"['a/b', 'c/d']\""),
        ("B=1\nif [ $B = 1 ]; then LR=1; else LR=§; fi\npython train.py --lr $LR", "2", "3"),
        ("UNUSED=§ # §\necho §\nmkdir -p §\npython train.py 2>&1 | tee §.txt", "a", "b"),
        ("python train.py --batch §", "16", "$((2 * 8))"),
        ('python "$(dirname "$0")/train.py" --seed $(date +%s) --data $HOME/$UNSET # §', "a", "b"),
        ("export MASTER_PORT=§ CUDA_VISIBLE_DEVICES=§\npython train.py", "1", "2"),
        ("#SBATCH §\npython train.py", "-N2 -J first -t 10", "--nodes 2 --job-name='a b' --time=1:00:00"),
        ("##SBATCH -N §\n#PBS -l walltime=§\ncd .\n#SBATCH -N §\npython train.py", "1", "2"),
        ("export DB_PASSWORD=§\npython train.py", "84712093", "529173"),
        ({"run.yaml": "logging:\n  level: §"}, "info", "debug"),
        ({"run.yaml": "base: &base {eps: 1}\nadam: {§}"}, "<<: *base", "eps: 1"),
        ("python train.py §quokka 3", "-", "--"),
        ("export §\npython train.py", "NCCL_DETERMINISTIC=true", "HCCL_DETERMINISTIC=true"),
    ],
)
def test_what_cannot_change_the_numbers_passes(files, first, second):
    verdict = both(files, first, second)
    assert verdict.is_clear, str(verdict)


def test_files_pair_by_name_then_by_order():
    actor, critic = "lr: 1", "lr: 2\nwd: 0"
    assert compared({"a.yaml": actor, "c.yaml": critic}, {"c.yaml": critic, "a.yaml": actor}).is_clear
    assert compared({"a.yaml": actor, "c.yaml": critic}, {"x.yaml": actor, "y.yaml": critic}).is_clear
    assert not compared({"a.yaml": actor, "c.yaml": critic}, {"a.yaml": critic, "c.yaml": actor}).is_clear


def test_the_environment_fills_in_variables(monkeypatch):
    save(".", {"train.sh": "python train.py --lr ${RATE:-1}"})
    monkeypatch.setenv("RATE", "2")
    assert read_settings(Path("train.sh")).settings["lr"] == "2"


def test_what_is_left_open_is_said():
    said = str(both("source /no/such.sh\npython train.py --seed $RANDOM --deepspeed ds.json", "", ""))
    assert "only a run could tell their values: seed, source: (arguments)." in said
    assert "by name only, unless you pack them too: deepspeed." in said


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_script_is_not_run(newline):
    script = "touch ran $(touch ran) `touch ran`\necho > ran\neval 'touch ran'\ntorchrun train.py \\\n --lr 1\n"
    Path("train.sh").write_text(script, newline=newline)
    assert read_settings(Path("train.sh")).settings["lr"] == "1"
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("text", "said"),
    [("ls", "starts no training"), ("A=xx\n" + "A=$A$A\n" * 60, "a variable of"), ("source run.sh", "calls itself")],
    ids=["empty", "doubling", "recursive"],
)
def test_a_bad_script_is_named(capsys, text, said):
    Path("run.sh").write_text(text)
    assert main(["config_check", "-d", "run.sh"]) == 2 and said in capsys.readouterr().err


def test_text_in_the_place_of_a_key_is_concealed():
    files = {
        "train.sh": "#SBATCH -Jalice\nmysql -ualice -pswordfish\npython train.py -palice -lr 1 -batch_size 2",
        "run.yaml": "api_keys: {swordfish: 1}\nhosts: [{users: {alice: 1}}]\nmix: {swordfishandmorewords: 1}",
    }
    packed = b"".join(packs.Pack(pack("run", files)).members.values()).decode()
    assert "alice" not in packed and "swordfish" not in packed
    assert '"lr"' in packed and '"batch_size"' in packed and '"api_keys.<text:' in packed
