"""What repeated --model flags and a --config file stand for."""

import codecs

import pytest

from umekomi import SetupError
from umekomi_server.configuration import ConfigurationSource
from umekomi_server.settings import DEFAULT_MODEL

TEAM = """\
http-port = 8080  # 社内用
max-seq-len = 64
key-file = "keys/team"

[models.embed]
model = "cl-nagoya/ruri-v3-310m"
revision = "abc"
pooling-layer = -1

[models."京都.v2"]
model = "kyoto.zip"
max-seq-len = 128
pooling-layer = [-2, -1]
stuck-seconds = 5
"""


def read(tmp_path, content, flags=None, variables=None):
    (tmp_path / "umekomi.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return ConfigurationSource(flags or {}, variables or {}, str(tmp_path / "umekomi.toml")).read()


def served(*models):
    found = ConfigurationSource({"model": list(models)} if models else {}, {}, None).read().models
    return {name: settings.model for name, settings in found.items()}


@pytest.mark.parametrize("saved", [TEAM.encode(), codecs.BOM_UTF8 + TEAM.replace("\n", "\r\n").encode()])
def test_each_model_has_its_own_settings_and_paths_count_from_the_file(tmp_path, saved):
    (tmp_path / "kyoto.zip").touch()
    server, models, _ = read(tmp_path, saved)
    assert (server.http_port, server.key_file) == (8080, str(tmp_path / "keys/team"))
    assert [(name, one.model, one.revision, one.max_seq_len, one.pooling_layer) for name, one in models.items()] == [
        ("embed", "cl-nagoya/ruri-v3-310m", "abc", 64, [-1]),
        ("京都.v2", str(tmp_path / "kyoto.zip"), None, 128, [-2, -1]),
    ]


def test_a_models_table_wins_over_a_flag_that_over_the_file_and_that_over_a_variable(tmp_path):
    server, models, _ = read(tmp_path, TEAM, {"max_seq_len": 32}, {"http_port": 1, "port": 2, "model": "other"})
    assert (server.http_port, server.port, [one.max_seq_len for one in models.values()]) == (8080, 2, [32, 128])


def test_a_model_is_served_under_its_name_or_under_what_was_typed(tmp_path):
    (path := tmp_path / "epoch=3").mkdir()
    assert served() == {DEFAULT_MODEL: DEFAULT_MODEL}
    assert served("a=org/x", "org/y", str(path), f"b={path}") == {
        "a": "org/x",
        "org/y": "org/y",
        str(path): str(path),
        "b": str(path),
    }


@pytest.mark.parametrize(
    ("models", "message"),
    [
        (["a=x", "a=y"], "two models are named a"),
        (["any=x"], "as 'any'"),
        (["=x"], "as ''"),
        (["a="], "names no model"),
    ],
)
def test_a_name_that_could_not_be_chosen_is_refused(models, message):
    with pytest.raises(SetupError, match=message):
        served(*models)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("htp-port = 1", "htp-port, which is no setting; did you mean http-port"),
        ("http_port = 1", "did you mean http-port"),
        ('[model.a]\nmodel = "x"', r"begins with \[models.NAME\]"),
        ('[modles.a]\nmodel = "x"', "did you mean models"),
        ('[models.a]\nmodel = "x"\npooling-stratgy = "CLS"', r"\[models.a\] of .* did you mean pooling-strategy"),
        ('[models.a]\nmodel = "x"\nhttp-port = 1', "move it above the first table"),
        ('[models.v3.1]\nmodel = "x"', r'as in \[models."v3.1"\]'),
        ("[models.a]\nmax-seq-len = 64", "needs one model"),
        ("[models]", "has no model"),
        ('[[models]]\nmodel = "x"', "each model must be a table"),
        ('model = "x"\n[models.a]\nmodel = "y"', "names its models in tables"),
        ('revision = "abc"\nmodel = ["x", "y"]', "a revision is one model's"),
        ('port = "80"', "must be a whole number"),
        ("port = true", "must be a whole number"),
        ('auth = "no"', "must be true or false"),
        (
            '[models.a]\nmodel = "x"\n[models.b]\nmodel = "y"\nprecision = "half"',
            "for the model b, --precision is 'half'",
        ),
        ("port = ", r"not valid TOML.*"),
        ("", "has no settings"),
        ("# 設定\nport = 1".encode("cp932"), "not in UTF-8"),
        ("port = 1".encode("utf-16"), "not in UTF-8"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, content, message):
    with pytest.raises(SetupError, match=message):
        read(tmp_path, content)
