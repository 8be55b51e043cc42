"""`apply --if-changed`, which the stack runs at every start."""

import pytest
from msgspec.structs import replace

from stream import Admin, Experiment, InputError
from stream.control.applied import apply_changed
from stream.kafka.embedded import embedded_broker

FILE = Experiment(name="page", window="1h", slots={"title": ["a", "b"]})


def test_an_edit_holds_until_the_file_changes_or_the_experiment_is_gone(tmp_path):
    def window_after(file, folder=tmp_path, **options):
        apply_changed(admin, [file], folder, 1, options)
        return admin.definition("page").experiment.window

    with embedded_broker() as settings:
        admin, changed = Admin(settings), replace(FILE, window="3h")
        assert window_after(FILE) == "1h"
        admin.apply([replace(FILE, window="2h")])
        assert window_after(FILE) == "2h"
        assert window_after(changed, dry_run=True) == "2h"
        assert window_after(changed) == "3h"
        admin.delete("page")
        assert window_after(changed) == "3h"
        with pytest.raises(InputError, match="--if-changed"):
            window_after(FILE, tmp_path / "absent")
