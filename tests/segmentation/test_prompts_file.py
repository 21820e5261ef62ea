"""The reader and the writer of the prompts file."""

import json

import pytest

from data_pipelines.errors import InputError
from data_pipelines.prompts import Prompt
from data_pipelines.prompts_file import ObjectPrompts, read_prompts_file, write_prompts_file

OBJECTS = {
    3: ObjectPrompts(
        "=été <b>",
        (("00000", Prompt((1, 2, 30.5, 40), [(5, 6)])), ("f_2", Prompt(exclude=(7, 8)))),
        (("3", "4"),),
        "5",
    ),
    1: ObjectPrompts(prompts=(("0", Prompt(points=(0, 0), restart=True)),)),
    2: ObjectPrompts("only a name"),
}


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_written_file_reads_back_in_any_unicode_encoding(tmp_path, encoding, newline):
    path = tmp_path / "prompts.json"
    write_prompts_file(path, OBJECTS)
    path.write_text(path.read_text("utf-8"), encoding, newline=newline)
    assert read_prompts_file(path) == OBJECTS


def test_version_is_optional_and_frames_may_be_numbers(tmp_path):
    record = {"id": 1.0, "name": None, "prompts": [{"frame": 0, "points": [3, 4]}], "remove": 9.0}
    (tmp_path / "p.json").write_text(json.dumps({"objects": [record]}))
    expected = ObjectPrompts(None, (("0", Prompt(points=[(3, 4)])),), (), "9")
    assert read_prompts_file(tmp_path / "p.json") == {1: expected}


def test_invalid_objects_are_not_written(tmp_path):
    with pytest.raises(InputError, match="control character"):
        write_prompts_file(tmp_path / "p.json", {1: ObjectPrompts("a\nb")})
    assert not list(tmp_path.iterdir())


def format_objects(*records):
    return json.dumps({"objects": records})


def format_prompt(**fields):
    return format_objects({"id": 4, "prompts": [{"frame": 0, "points": [1, 1]}, fields]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"objects": [\n{"id": 1} {}]}', "not valid JSON: Expecting ',' delimiter: line 2"),
        ("[]", 'expected {"objects": ...}'),
        ('{"version": 2, "tracks": []}', "upgrade vos-jax"),
        ('{"objects": {"1": {}}}', "objects must be a list"),
        ('{"objects": [{"id": 1, "id": 2}]}', "the key 'id' occurs twice"),
        (format_objects({"name": "a"}), "objects[0]: the key 'id' is missing"),
        (format_objects({"id": 1}, {"id": 0}), "objects[1]: id must be an integer from 1"),
        (format_objects({"id": True}), "objects[0]: id must be an integer"),
        (format_objects({"id": 1}, {"id": 1}), "objects[1]: an earlier object has the id 1"),
        (format_objects({"id": 1, "box": []}), "objects[0]: unknown key 'box'; the keys are"),
        (format_objects({"id": 1, "name": 5}), "object 1: a name must be"),
        (format_objects({"id": 1, "absent": [3, 4]}), "object 1: absent[0]: an interval must be"),
        (format_objects({"id": 1, "remove": True}), "object 1: remove: a frame must be"),
        (format_prompt(box=[1, 1, 9, 9]), "object 4: prompts[1]: the key 'frame' is missing"),
        (format_prompt(frame=1), "prompts[1]: an object needs a box, or a point"),
        (format_prompt(frame=1, box=[9, 9, 5, 5]), "prompts[1]: the box 9,9,5,5 contains no pixel"),
        (format_prompt(frame=1, points=[[True, 2]]), "prompts[1]: a point must be the numbers"),
        (format_prompt(frame=1, points=[[10**400, 2]]), "prompts[1]: a point must be the numbers"),
        (format_prompt(frame=1, points=[3, 3], restart="no"), "restart must be true or false"),
    ],
    ids=lambda value: value[:30],
)
def test_malformed_file_is_rejected_by_entry_and_cause(tmp_path, text, message):
    (tmp_path / "p.json").write_text(text)
    with pytest.raises(InputError, match=r"p\.json: ") as error:
        read_prompts_file(tmp_path / "p.json")
    assert message in str(error.value)
