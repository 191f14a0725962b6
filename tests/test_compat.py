import pytest

from pytest_qnn import compat


@pytest.mark.parametrize("package", ["executorch", "torch", "torchao"])
@pytest.mark.parametrize(("suffix", "checked"), [("", True), ("+cpu", True), ("+1a2b3c", False), (".post1", False)])
def test_the_patches_need_each_package_at_its_checked_release(monkeypatch, package, suffix, checked):
    monkeypatch.setattr(compat, "package_version", lambda name: compat.CHECKED[name] + suffix * (name == package))
    assert compat.is_checked() == checked
