import json

import pytest

from fxplace import PlacementError
from fxplace.config import limits
from fxplace.config.placement_file import format_rules, read_rules
from fxplace.config.rules import last_match, parse_rule
from tests.support.harness import DEVICES, A, B, C, compiled, devices_used, mlp, random_batches, regression, training

pytestmark = pytest.mark.simulated

TOML = """
[[placement]]
select = " 0 : Backward "
device = [" SIM:1", "sim : 2"]

[[placement]]
select = "*:FORWARD"
device = "Sim"
"""
JSON = json.dumps(
    {"placement": [{"select": "0:backward", "device": [B, C]}, {"select": "*:forward", "device": A}]}, indent=1
)


def meaning(rules):
    return [(rule.components, rule.phase, rule.devices) for rule in rules]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("name", "text"), [("a.toml", TOML), ("a.JSON", JSON), ("a.txt", JSON), ("a", TOML)])
def test_files_as_people_save_them(tmp_path, name, text, newline, encoding):
    (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
    assert meaning(read_rules(tmp_path / name, DEVICES)) == [(("0",), "backward", (B, C)), (("*",), "forward", (A,))]


def test_a_file_places_a_step(tmp_path):
    (path := tmp_path / "placement.toml").write_text(TOML)
    step = compiled(training(mlp(4, 4), regression).step, placement=str(path))
    step(*random_batches((6, 4), (6, 4))[0])
    assert devices_used(step, "weight_grad") == {(B, C)}


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.toml", b"placements = []", 'unknown key "placements". Did you mean "placement"?'),
        ("a.toml", b'placement = [{select="*", device="sim"}, {selector="*"}]', 'entry 2: unknown key "selector". Did'),
        ("a.toml", b'placement = [{select="*"}]', 'entry 1: the key "device" is missing'),
        ("a.toml", b'placement = [{select=0, device="sim"}]', "entry 1: the selector 0 is not a string"),
        ("a.toml", b'placement = [{select="*", device=1}]', "entry 1: 1 is not a device"),
        ("a.toml", b'placement = [{select="*:updte", device="sim"}]', 'Did you mean "update"?'),
        ("a.toml", b'placement = [{select="*", device="__import__(\'os\')"}]', "is not a device"),
        ("a.toml", b'[placement]\n"*" = "sim"', "must be a list"),
        ("a.toml", b"version = 2\nplacement = []", "version 2"),
        ("a.toml", b"\nplacement = [", "not valid TOML"),
        ("a.toml", b"", '"placement" is missing'),
        ("a.toml", b"# caf\xe9", "not UTF-8"),
        ("a.json", b'{"placement":\n[],}', "line 2"),
        ("a.json", b'{"placement": [], "placement": []}', "given twice"),
        ("a.json", b"[]", "found a list"),
        pytest.param("a.json", b"[" * 100_000, "not valid JSON", id="deep"),
    ],
)
def test_a_fault_names_the_file_and_the_entry(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(PlacementError) as raised:
        read_rules(tmp_path / name, DEVICES)
    assert str(raised.value).startswith(str(tmp_path / name))
    assert words in str(raised.value)


def test_missing_and_oversized_files(tmp_path):
    with pytest.raises(PlacementError, match="cannot be read"):
        read_rules(tmp_path / "absent.toml", DEVICES)
    with (tmp_path / "big.toml").open("wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)
    with pytest.raises(PlacementError, match="larger than the limit"):
        read_rules(tmp_path / "big.toml", DEVICES)


def test_written_rules_read_back(tmp_path):
    (path := tmp_path / "a.toml").write_text(format_rules([('a"\\\x7f\né:update', (A,)), ("*", (B, C))]), "utf-8")
    assert meaning(read_rules(path, DEVICES)) == [(('a"\\\x7f\né',), "update", (A,)), (("*",), None, (B, C))]


@pytest.mark.parametrize(
    ("selector", "covered", "missed"),
    [
        ("*", ["", "a.b"], []),
        ("layers", ["layers", "layers.3.mlp"], ["layers2", "", "model.layers"]),
        ("layers.2-10", ["layers.2", "layers.10.mlp"], ["layers.1", "layers.11", "layers", "layers.x"]),
        ("*.mlp", ["0.mlp.up"], ["mlp", "a.b.mlp"]),
    ],
)
def test_selectors(selector, covered, missed):
    rules = [parse_rule(selector, A, DEVICES)]
    assert [name for name in covered + missed if last_match(rules, [name], "forward")] == covered
