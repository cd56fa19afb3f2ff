"""`timm:` targets. timm needs a torchvision built for the installed torch, so these run only beside one."""

import sys

import pytest

import compnets


def test_without_timm_the_message_says_what_to_install(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    run = cli("check", "timm:resnet18")
    assert run.status == 2 and "pip install timm" in run.text


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_an_image_model_gets_the_laws_that_apply(name):
    pytest.importorskip("timm")
    report = compnets.check(compnets.load(f"timm:{name}"), effort=0.1)
    assert {each.law: each.outcome for each in report.results} == dict.fromkeys(
        ("batch-independent", "deterministic"), "passed"
    )


def test_an_unknown_name_suggests_the_nearest(cli):
    pytest.importorskip("timm")
    run = cli("check", "timm:resnet118")
    assert run.status == 2 and "Did you mean" in run.text
