"""`images=` and `data_root=` in S3, against moto on loopback."""

import gzip
import json
import shutil

import boto3
import pytest
from s3_server import serving_s3
from sample_data import encoded, noise, pack, survey_folder, write, write_classes

from metatrail.datasets.catalog import survey
from metatrail.datasets.files import buckets
from metatrail.datasets.specs import DataError, DataSpec
from metatrail.orchestrator.cli.main import main

COUNTS = dict.fromkeys(["a", "b c", "é+%20", "d", "e", "f"], 3)


@pytest.fixture(scope="module")
def lab():
    with serving_s3():
        yield boto3.resource("s3").Bucket("lab")


@pytest.fixture
def upload(lab, tmp_path):
    def send(folder):
        for path in folder.rglob("*.*"):
            lab.put_object(Key=str(path.relative_to(tmp_path.parent)), Body=path.read_bytes())
        return f"s3://lab/{folder.relative_to(tmp_path.parent)}"

    return send


def fingerprint(images, cache):
    return survey_folder(images, "online", cache).fingerprint


def test_a_folder_an_archive_and_a_table_read_as_they_do_on_a_disk(upload, root, cache, tmp_path):
    expected = fingerprint(write_classes(root, COUNTS), cache)
    assert fingerprint(upload(root), cache) == expected

    (packed := tmp_path / "packed").mkdir()
    archive = pack(shutil.copytree(root, tmp_path / "copy"), packed / "images", "gztar")
    assert fingerprint(f"{upload(packed)}/{archive.name}", cache) == expected

    rows = [f"{path.relative_to(root)},{path.parent.name}" for path in root.glob("*/*")]
    (root / "labels.csv").write_text("\n".join(["path,label", *rows]))
    assert fingerprint(f"{upload(root)}/labels.csv", cache) == expected


def test_the_copy_follows_the_bucket_and_fetches_only_what_changed(lab, upload, root, cache):
    address = upload(write_classes(root, COUNTS))
    prefix, copy = address.removeprefix("s3://lab/"), buckets.on_disk(address, cache)
    before = {path: path.stat().st_ctime_ns for path in copy.glob("[de]/*")}
    lab.objects.filter(Prefix=f"{prefix}/f/").delete()
    changes = {"a/0.png": encoded(noise("edited", (9, 9))), "a/new.gz": gzip.compress(b"packed")}
    for name, content in changes.items():
        lab.put_object(Key=f"{prefix}/{name}", Body=content)
    assert buckets.on_disk(address, cache) == copy and not (copy / "f").exists()
    assert changes == {name: (copy / name).read_bytes() for name in changes}
    assert len(before) == 6 and before == {path: path.stat().st_ctime_ns for path in before}


def test_a_data_root_gives_only_the_set_that_is_asked_for(upload, root, cache):
    write_classes(root / "miniplaces", {f"scene{number}": 3 for number in range(30)})
    write(root / "other/large.png", noise("other"))
    spec = DataSpec(source="places", size=8, queries=1, test_ways=[5])
    there, here = (survey(spec, "few_shot", each, None, cache) for each in (upload(root), root))
    assert there.fingerprint == here.fingerprint and not list(cache.rglob("large.png"))
    with pytest.raises(DataError, match=r"Put into s3://lab/empty/miniplaces,"):
        survey(spec, "few_shot", "s3://lab/empty", None, cache)


@pytest.mark.parametrize("address", ["s3://lab/nothing", "s3://no-bucket/photos"])
def test_a_wrong_address_is_named(address, lab, cache):
    with pytest.raises(DataError, match=address):
        buckets.on_disk(address, cache)


def test_the_command_takes_an_address(upload, root, cache, tmp_path, capsys):
    settings = [f"images={upload(write_classes(root, COUNTS))}/", f"out={tmp_path}/out"]
    with pytest.raises(SystemExit):
        main(["check", "--json", "experiment=folder_stream", f"cache={cache}", *settings])
    found = json.loads(capsys.readouterr().out)
    assert (found["classes"], found["images"], found["problems"]) == (6, 18, [])
