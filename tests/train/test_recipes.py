import dataclasses
import json
import math

import numpy as np
import pytest

from kgfast import InputError
from kgfast.alignment.models import ALIGNMENT_RECIPES
from kgfast.train.recipes import Recipe, resolve_recipe


def test_settings_override_the_file_which_overrides_the_recipe(tmp_path):
    config = tmp_path / "settings.toml"
    config.write_bytes(b"\xef\xbb\xbf# saved by Notepad\r\ndim = 7\r\nepochs = 3\r\nlearning_rate = 1\r\n")
    recipe = resolve_recipe(ALIGNMENT_RECIPES, "default", config, {"epochs": 5, "dim": None})
    assert recipe == dataclasses.replace(ALIGNMENT_RECIPES["default"], dim=7, epochs=5, learning_rate=1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dim", 0),
        ("dim", 1.5),
        ("dim", "8"),
        ("epochs", 0),
        ("epochs", True),
        ("batch_size", -1),
        ("dropout", 1),
        ("dropout", math.nan),
        ("dim", 10**30),
        ("layers", 10**6),
        ("heads", 0),
        ("value_lag", 3),
        ("attention_learning_rate", -1),
        ("learning_rate", 0),
        ("learning_rate", True),
        ("learning_rate", 10**39),
        ("learning_rate", math.inf),
    ],
)
def test_the_error_for_an_invalid_value_names_the_setting_and_value(name, value):
    with pytest.raises(InputError, match=f"{name} must be .*, not {value!r}"):
        resolve_recipe(ALIGNMENT_RECIPES, "default", None, {name: value})


def test_numpy_scalars_are_converted_to_python_numbers():
    recipe = resolve_recipe(ALIGNMENT_RECIPES, "default", None, {"dim": np.int64(8), "dropout": np.float32(0.5)})
    assert json.loads(json.dumps(dataclasses.asdict(recipe))).items() > {("dim", 8), ("dropout", 0.5)}


def test_the_error_for_an_unknown_recipe_lists_the_valid_names():
    with pytest.raises(InputError, match=r"recipe must be .*'default'.*, not 'best'"):
        resolve_recipe(ALIGNMENT_RECIPES, "best", None, {})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"dim = 8\nepochs: 3\n", "line 2"),
        (b"lr = 0.1\n", "there is no setting 'lr'.*learning_rate"),
        (b"[training]\ndim = 8\n", "there is no setting 'training'"),
        (b'dim = "8"\n', "dim must be"),
        (b"# r\xe9glages\n", "not UTF-8"),
    ],
)
def test_the_error_for_an_invalid_config_names_the_file(tmp_path, content, message):
    (tmp_path / "settings.toml").write_bytes(content)
    with pytest.raises(InputError, match=rf"settings\.toml.*{message}"):
        resolve_recipe(ALIGNMENT_RECIPES, "default", tmp_path / "settings.toml", {})


def test_a_setting_cannot_be_declared_without_a_validator():
    with pytest.raises(TypeError, match=r"hops must be Annotated\[type, validator\]"):
        dataclasses.make_dataclass("UnvalidatedRecipe", [("hops", int, 3)], bases=(Recipe,), frozen=True)()
