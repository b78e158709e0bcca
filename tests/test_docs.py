"""The manual's examples run, its links lead somewhere, and it quotes the code truly."""

import ast
import dataclasses
import importlib.util
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import xla_dcp
import xla_dcp.hf
import xla_dcp.layout
from xla_dcp.options import size_in_bytes

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "examples" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\s*)?```python\n(.*?)```", re.DOTALL)
API = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
# The other classes' methods are hooks that only torch calls.
WITH_MEMBERS = (xla_dcp.CheckpointManager, xla_dcp.Run)
GROUPS = {"ranks": "Rank", **{g: g.title() for g in ("storage", "writing", "reading", "matching")}}


def examples(page):
    blocks = [code for skip, code in BLOCK.findall(page.read_text()) if not skip]
    if importlib.util.find_spec("torch_xla") is None:
        blocks = [code for code in blocks if "torch_xla" not in code]
    return blocks


def name_of(page):
    return page.name if page.parent.name != "examples" else "examples"


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=name_of)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("XLA_USE_SPMD", raising=False)
    if "torch_xla" not in "".join(examples(page)):
        # Without SPMD, transformers would wait for a process on each other device.
        monkeypatch.setenv("CPU_NUM_DEVICES", "1")
    script = tmp_path / "example.py"
    script.write_text("\n".join(examples(page)).replace("gs://my-bucket", str(tmp_path / "bucket")))
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_the_readme_resumes_when_it_is_run_again_as_pasted(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        exec(examples(ROOT / "README.md")[0], {})
    assert capsys.readouterr().out.splitlines() == [
        "resumed from 0 and now has the steps [100, 200, 300]",
        "resumed from 300 and now has the steps [400, 500, 600]",
    ]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_blocks_compile_and_links_lead_somewhere(page):
    text = page.read_text()
    for _, code in BLOCK.findall(text):
        compile(code, page.name, "exec")
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", text)):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def public_calls():
    """Each public function, constructor and method, by name."""
    calls = {name: getattr(xla_dcp, name) for name in xla_dcp.__all__}
    calls |= {name: getattr(xla_dcp.layout, name) for name in xla_dcp.layout.__all__}
    del calls["Rule"]
    for cls in WITH_MEMBERS:
        calls |= {f"{cls.__name__}.{k}": v for k, v in vars(cls).items() if not k.startswith("_")}
    return {
        name: call.fget if isinstance(call, property) else call
        for name, call in calls.items()
        if not (inspect.isclass(call) and issubclass(call, BaseException))
    }


def options_of(call):
    parameters = inspect.signature(call).parameters.values()
    return {one.name: one.default for one in parameters if one.default is not one.empty}


def options_in(text):
    """The `(name, default)` of each `name=default` in the text's code spans."""
    code = "\n".join(re.findall(r"`([^`]+)`", text))
    for name, default in re.findall(r"""(\w+)=("[^"]*"|\(\)|[\w.-]+)""", code):
        value = ast.literal_eval(default)
        yield name, size_in_bytes(value) if name == "memory_limit" else value


@pytest.mark.parametrize("name", public_calls())
def test_the_api_page_has_each_call_with_its_options_and_their_defaults(name):
    """To pass, write `option=default` in backticks, anywhere on the page."""
    call = public_calls()[name]
    assert re.search(rf"`(xla_dcp\.)?{name.rpartition('.')[2]}[`(]", API)
    if name in ("Stats", "RestoreReport"):
        assert [one.name for one in dataclasses.fields(call) if f"`{one.name}`" not in API] == []
    else:
        documented = list(options_in(API))
        if name == "CheckpointManager.restore":
            documented.append(("memory_limit", None))  # The page says that it is the manager's.
        assert [option for option in options_of(call).items() if option not in documented] == []


@pytest.mark.parametrize("name", ["from_pretrained", "export", "CheckpointMixin"])
def test_the_api_page_has_the_hugging_face_options(name):
    section = API.partition("## Hugging Face")[2]
    shared = listed_under("Rank options") | listed_under("Storage options")
    own = {k: v for k, v in options_of(getattr(xla_dcp.hf, name)).items() if k not in shared}
    assert [option for option in own if f"`{option}" not in section] == []
    assert set(own.items()) <= set(options_in(API))


def listed_under(heading):
    """The names in the first column of the first table after the heading."""
    table = re.search(rf"^#+ {heading}\n.*?\n(\|.*?)\n\n", API, re.S | re.M)[1]
    return set(re.findall(r"`(\w+)=", " ".join(row.split("|")[1] for row in table.splitlines())))


def test_the_api_page_gives_each_call_exactly_the_options_that_it_takes():
    table = API.partition("| call | groups that it takes |")[2].partition("\n\n")[0]
    rows = re.findall(r"^\| (`.*`) \| (.*) \|$", table, re.M)
    assert len(rows) >= 6
    for names, groups in rows:
        listed = set(re.findall(r"`(\w+)`", groups))
        for group in GROUPS.keys() & groups.split(", "):
            listed |= listed_under(f"{GROUPS[group]} options")
        for name in re.findall(r"`(\w+)`", names):
            own = listed_under(f"`{name}`") if name == "CheckpointManager" else set()
            assert listed | own == options_of(getattr(xla_dcp, name)).keys() - {"uri"}, name


def messages_in_the_source():
    """All text in the package, with … for what an f-string fills in."""
    for path in (ROOT / "xla_dcp").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.JoinedStr):
                yield "".join(v.value if isinstance(v, ast.Constant) else "…" for v in node.values)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value


def test_troubleshooting_quotes_real_messages():
    page = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    quoted = re.findall(r"`([^`]+)`", " ".join(re.findall(r"^\| (`.*?`) \|", page, re.M)))
    source = "\n".join(messages_in_the_source())
    assert len(quoted) > 30
    assert [message for message in quoted if message not in source] == []
