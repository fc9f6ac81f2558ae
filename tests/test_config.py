"""Tests loading configs, overriding their values, and rejecting invalid keys and values."""

import dataclasses
import json

import pytest

from lgffn_jax.config import CONFIG_KEYS, load_config
from lgffn_jax.models.architecture import VitConfig
from lgffn_jax.workflows.training.run_config import RunConfig
from tests.support.cli import run_cli, run_training


def test_paper_config_matches_published_protocol():
    config = load_config("paper")
    assert config.train.to_dict().items() >= {
        ("epochs", 100),
        ("batch_size", 32),
        ("learning_rate", 1e-5),
        ("weight_decay", 0.01),
        ("precision", "float32"),
    }
    assert (config.model.name, config.data.subset) == ("lgffn", 160)
    assert load_config("demo").train.precision == "auto"


def test_config_file_accepts_argument_and_overrides(tmp_path):
    config_path = tmp_path / "my config.py"
    config_path.write_text(
        "from lgffn_jax.config import default_config\n"
        "def get_config(epochs):\n"
        "    config = default_config()\n"
        "    config.train.epochs = int(epochs)\n"
        "    config.data.mpp = 1\n"
        "    return config\n"
    )
    config = load_config(
        f"{config_path}:7", {"data.positive_class": "007", "model.widths": "(8, 16)"}
    )
    assert (config.train.epochs, config.data.mpp) == (7, 1.0)
    assert (config.data.positive_class, config.model.widths) == ("007", (8, 16))
    assert load_config("paper:resnet18").model.name == "resnet18"
    run_cli("--config", f"{config_path}:7", "--workdir", tmp_path / "run").assert_user_error(
        "data.path"
    )


@pytest.mark.parametrize(
    ("flag", "expected_text"),
    [
        ("--config.train.epoch=3", "Did you mean train.epochs?"),
        ("--config.train.epochs=0", "1 or more"),
        ("--config.train.epochs=2.5", "integer"),
        ("--config.train.learning_rate=nan", "above 0"),
        ("--config.train.precision=half", "bfloat16"),
        ("--config.data.image_size=100", "multiple of 32"),
        ("--config.data.fold=1", "data.fold=1"),
        ("--config.data.path=", "must be a path"),
        ("--config.data.ink=drop", "one of remove, keep"),
        ("--config.data.ink=keep", "patch-level model"),
        ("--config.model.name=resnet-18", "Did you mean resnet18?"),
        ("--config.model.name=vgg16", "model.widths="),
        ("--epochs=3", "unrecognized"),
    ],
)
def test_invalid_key_or_value_is_rejected_before_creating_workdir(tmp_path, flag, expected_text):
    run_training(tmp_path / "no data", tmp_path / "run", flag).assert_user_error(expected_text)
    assert not (tmp_path / "run").exists()


def test_error_names_invalid_config_or_command(tmp_path):
    run_cli("--config", "papr").assert_user_error("Did you mean paper?")
    run_cli("--config", "absent.py").assert_user_error("absent.py")
    run_cli("predcit").assert_user_error("Did you mean predict?")
    config_path = tmp_path / "typo.py"
    config_path.write_text(
        "from lgffn_jax.config import default_config\n"
        "def get_config():\n"
        "    default_config().train.epoch = 3\n"
    )
    run_cli("--config", config_path).assert_user_error("typo.py", "epochs")


def test_run_config_serializes_every_key_in_stored_order():
    config = load_config("finetune:vit")
    run_config = RunConfig.from_config(config)
    assert json.dumps(run_config.serialize()) == json.dumps(config.to_dict())

    model_config = dataclasses.replace(run_config.model, vit=VitConfig(num_heads=3))
    model_section = dataclasses.replace(run_config, model=model_config).serialize()["model"]
    assert list(model_section) == [*config.model, "vit"]
    assert model_section["vit"]["heads"] == 3


def test_docs_list_every_key(request):
    docs_text = (request.config.rootpath / "docs/configs.md").read_text()
    assert [name for name in CONFIG_KEYS if f"`{name}`" not in docs_text] == []
