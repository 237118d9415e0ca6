"""The stored format. The files in `fixtures` are released ones, and must never be changed."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from cfgcache import Profile
from cfgcache.budget import storage
from tests.engine.disks import full_disk

RELEASED = Path(__file__).parents[1] / "fixtures" / "version1.json"


def resealed(change):
    """An edit by someone who mends the checksum."""

    def edit(text):
        document = json.loads(text)
        change(document["entries"][0])
        return json.dumps(document | {"checksum": storage.checksum(document["entries"])})

    return edit


@pytest.mark.parametrize(
    ("file", "predictor"), [("version1.json", "line"), ("version2.json", "curve"), ("version3.json", "curves")]
)
def test_a_saved_profile_is_the_same_when_loaded(file, predictor, tmp_path):
    profile = Profile.load(RELEASED.with_name(file))
    assert profile.entries[0].predictor == predictor
    profile.save(tmp_path / "a.json")
    assert Profile.load(str(tmp_path / "a.json")) == profile
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"] and (tmp_path / "a.json").stat().st_size < 8000


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "  \r\n\r\n"),
        lambda text: json.dumps(json.loads(text), sort_keys=True),
        lambda text: text.replace("[1.0,", "[1,"),
        lambda text: json.dumps(json.loads(text, parse_int=float)),
    ],
)
def test_an_editor_or_a_formatter_changes_nothing(resave, tmp_path):
    text = RELEASED.read_text()
    (tmp_path / "a.json").write_bytes(resave(text).encode())
    assert resave(text) != text and Profile.load(tmp_path / "a.json") == Profile.load(RELEASED)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: "[" * 100_000, "not JSON"),
        (lambda text: "[]", '"format" is not'),
        (lambda text: text + " " * storage.MAX_BYTES, "over the limit"),
        (lambda text: text.replace('"version": 1', '"version": 5'), "newer cfgcache"),
        (lambda text: text.replace('"version": 1', '"version": true'), "Expected `int`, got `bool`.*version"),
        (lambda text: text.replace('"psnr": ', '"psnr": 1'), "edited"),
        (lambda text: text.replace('"passes": "F', '"passes": "f'), "edited"),
        *((lambda text, x=x: text.replace("[1.0,", f"[{x},"), "not a finite") for x in ("NaN", "1e999", "9" * 400)),
        (resealed(lambda entry: entry.pop("passes")), "missing required field `passes`"),
        (resealed(lambda entry: entry.update(passes=entry["passes"] + "F")), "one for each noise level"),
        (resealed(lambda entry: entry.update(restarts=[99])), "restarts"),
        (resealed(lambda entry: entry.update(constants=[1.0, 2.0])), "constants are not those of its predictor"),
        (resealed(lambda entry: entry.update(predictor="spline")), "Invalid enum value 'spline'"),
        (resealed(lambda entry: entry.update(scores=[])), "budget is missing"),
        (resealed(lambda entry: entry["weights"][0][1].pop()), "weights do not match"),
        (resealed(lambda entry: entry["weights"][0][0].__setitem__(0, 1e30)), "weight beyond"),
        (resealed(lambda entry: entry["weights"][0][0].__setitem__(0, "1")), "Expected `float`, got `str`.*weights"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(damage, cause, tmp_path):
    (tmp_path / "a.json").write_text(damage(RELEASED.read_text()))
    with pytest.raises(ValueError, match=f"a.json: .*{cause}"):
        Profile.load(tmp_path / "a.json")


def test_a_failed_save_leaves_the_old_file(tmp_path):
    profile, path = Profile.load(RELEASED), tmp_path / "a.json"
    path.write_text("old")
    with pytest.raises(OSError, match=r"a\.json"), full_disk():
        profile.save(path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_merging():
    profile = Profile.load(RELEASED)
    entry = profile.entries[0]

    def changed(**setting):
        return Profile((replace(entry, fitted_for=replace(entry.fitted_for, **setting)),))

    assert len(Profile.merge([profile, changed(latents=(8, 4, 4)), profile]).entries) == 2
    with pytest.raises(ValueError, match="one model class"):
        Profile.merge([profile, changed(denoisers=("Other",))])
    with pytest.raises(ValueError, match="1 to 32 entries, not 33"):
        Profile.merge(changed(latents=(size,)) for size in range(33))


def test_an_empty_path_is_refused():
    for use in (Profile.load, Profile.load(RELEASED).save):
        with pytest.raises(ValueError, match="profile's path must not be empty"):
            use("")
