"""Removing a folder that another node removes too."""

import os
from pathlib import Path

from lmprep_common.storage.files import remove_tree


def test_a_subfolder_that_vanishes_once_it_is_open_does_not_stop_the_removal(monkeypatch):
    for name in "ab":
        Path("trash", name).mkdir(parents=True)
    fstat = os.fstat
    calls = []

    def as_on_a_network_mount(descriptor):
        calls.append(descriptor)
        if len(calls) == 2:  # the first is for the folder itself
            raise FileNotFoundError
        return fstat(descriptor)

    monkeypatch.setattr(os, "fstat", as_on_a_network_mount)
    remove_tree(Path("trash"))
    assert len(calls) > 2 and not Path("trash").exists()
