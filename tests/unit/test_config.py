import codecs
import json
import pickle

import numpy as np
import pytest

from torchattn_ops import ArgumentError
from torchattn_ops.schedule import SolAttention

SETTING = {
    "tau": 1.5, "thresh_type": "exact", "kv_splits": 2, "sink_tokens": 64, "sink_start": None,
    "dense_steps": 6, "dense_layers": [0, 1, 38], "dense_backend": "torch_sdpa",
    "reorder": "morton3d", "compile_mode": "default", "strict": False,
}  # fmt: skip
TEXT = json.dumps(SETTING, indent=2)
WHOLE = {"infer_steps": 40, "prompt": "café", "tau": 9, "sol_attn_setting": SETTING}


def load(tmp_path, data):
    path = tmp_path / "sol.json"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return SolAttention.from_config(path)


def test_every_value_is_read():
    config = SolAttention.from_config(SETTING).to_config()
    assert {key: config[key] for key in SETTING} == SETTING | {"dense_layers": (0, 1, 38)}


def test_dict_text_path_and_constructor_agree(tmp_path):
    clean = SolAttention(**SETTING)
    assert load(tmp_path, TEXT) == clean
    for config in (str(tmp_path / "sol.json"), TEXT, WHOLE, clean.to_config()):
        assert SolAttention.from_config(config) == clean
    assert pickle.loads(pickle.dumps(clean)) == clean
    assert SolAttention.from_config(WHOLE, tau="2").tau == 2.0
    assert SolAttention.from_config({"sol_attn_setting": None}) == SolAttention()


SAVED = {
    "byte-order mark": codecs.BOM_UTF8 + TEXT.encode(),
    "UTF-16": TEXT.encode("utf-16"),
    "UTF-16 without a mark": TEXT.encode("utf-16-be"),
    "CRLF": TEXT.replace("\n", "\r\n") + "\r\n\r\n",
    "CR": TEXT.replace("\n", "\r"),
    "whole config": json.dumps(WHOLE),
    "whole config in cp1252": json.dumps(WHOLE, ensure_ascii=False).encode("cp1252"),
    "values as JSON text": json.dumps({k: json.dumps(v).strip('"') for k, v in SETTING.items()}),
    "values as padded capitals": json.dumps({k: f" {v} ".upper() for k, v in SETTING.items()}),
    "whole numbers as floats": json.dumps(SETTING | {"dense_steps": 6.0, "kv_splits": 2.0}),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, how):
    assert repr(load(tmp_path, SAVED[how])) == repr(SolAttention(**SETTING))


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("dense_layers", "0-1,38", (0, 1, 38)),
        ("dense_layers", ["4 - 6", 2, "5,", "0"], (0, 2, 4, 5, 6)),
        ("dense_layers", 12, (12,)),
        ("dense_layers", "12", (12,)),
        ("dense_layers", np.arange(2), (0, 1)),
        ("dense_layers", {3, 1}, (1, 3)),
        ("dense_layers", "0, -3 - -1", (-3, -2, -1, 0)),
        ("dense_layers", [-1, "-2"], (-2, -1)),
        ("keep", "0.2", 0.2),
        ("block_size", " [64, 64.0]", (64, 64)),
        ("block_size", "64x64", (64, 64)),
        (
            "keep",
            {"Default": ".1", "-1": 1, "0-1,4": None},
            ((0, 1, None), (4, 4, None), (-1, -1, 1.0), (0, -1, 0.1)),
        ),
        ("tau", {3: 2, "5--2": "1.5"}, ((3, 3, 2.0), (5, -2, 1.5))),
        ("dense_layers", "", ()),
        ("dense_layers", None, ()),
        ("strict", "false", False),
        ("strict", "0", False),
        ("strict", "True", True),
        ("strict", 1, True),
        ("kv_splits", "auto", "auto"),
        ("sink_start", "0", 0),
        ("tau", "5e-1", 0.5),
        ("reorder", None, "none"),
        ("dense_backend", "aiter_sage_attn", "aiter_sage_attn"),
        ("compile_mode", "sm120_compile_once", "sm120_compile_once"),
    ],
)
def test_spellings(key, value, expected):
    assert repr(getattr(SolAttention.from_config({key: value}), key)) == repr(expected)


BAD_VALUES = {
    "tau": ["1,5", "nan", float("inf"), -1, True, None, [1.0], 10**400],
    "keep": [
        0,
        20,
        "20%",
        True,
        {},
        {"0-3": 0.1, "3": 0.2},
        {"-3--1": 0.1, "-2": 0.2},
        {"": 0.1},
        {"a": 0.1},
        {"0": 2},
        {"default": 0.1, "0--1": 0.2},
        {"2--1": 0.1, "2": 0.2},
    ],
    "method": ["radial", None],
    "grouping": ["cubes"],
    "block_size": [128, [128], [256, 64], "128", [True, 64], None],
    "keep_rounding": ["floor"],
    "dense_last_steps": [-1, 1.5, "-5%"],
    "num_layers": [0, -1],
    "thresh_type": ["full", None],
    "kv_splits": [3, True, "many"],
    "sink_tokens": [-1, "1.000", "1,000"],
    "sink_start": [-1, 0.5, False],
    "dense_steps": ["0,2", "100%", "%", True, None],
    "dense_layers": [
        "3-1",
        "-1--3",
        "2--1",
        "-1-2",
        "-0",
        "1-",
        "0 1",
        [0.5],
        [True],
        [[0]],
        {"0": 1},
        "0-99999999",
    ],
    "dense_backend": ["xformers"],
    "reorder": ["hilbert", True],
    "compile_mode": ["fast"],
    "strict": ["maybe", 2, None],
    "precision": ["int4"],
}


@pytest.mark.parametrize("key", BAD_VALUES)
def test_a_bad_value_is_named(key):
    for value in BAD_VALUES[key]:
        with pytest.raises(ArgumentError, match=f"^{key} must be") as error:
            SolAttention.from_config({key: value})
        assert repr(value) in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"dense_step": 6}', "unknown key 'dense_step' .did you mean 'dense_steps'"),
        ('{"infer_steps": 40}', "must hold it under 'sol_attn_setting'"),
        ('{"tau": 1, "tau": 2}', "tau is given twice"),
        ('{\r\n"tau": 1,\r\n// note\r\n}', "line 3.*no comments"),
        ('{"keep": {"0": 0.1, "0": 0.2}}', "0 is given twice"),
        ('{"tau": 1,}', "trailing commas"),
        ("{\u201ctau\u201d: 1}", "straight double quotes"),
        ('{"tau": NaN}', "tau must be a finite"),
        ("\ufeff\n", "empty"),
        ("[1.5]", "JSON object"),
        ('{"sol_attn_setting": true}', "JSON object"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, text, message):
    with pytest.raises(ArgumentError, match=f"sol.json: .*{message}"):
        load(tmp_path, text)


def test_a_missing_file_is_named():
    with pytest.raises(FileNotFoundError, match="nowhere"):
        SolAttention.from_config("nowhere.json")


def test_a_setting_with_ranges_survives_json_and_pickle():
    setting = SolAttention(
        method="sla", keep={"0-1": 0.5, "-1": None, "default": 0.1}, num_layers=9
    )
    assert SolAttention.from_config(json.dumps(setting.to_config(), sort_keys=True)) == setting
    assert pickle.loads(pickle.dumps(setting)) == setting


def test_a_whole_config_gives_the_number_of_steps():
    whole = {"infer_steps": 40, "sol_attn_setting": {"dense_last_steps": 2}}
    assert SolAttention.from_config(whole).num_steps == 40
    whole["sol_attn_setting"] = {}
    assert SolAttention.from_config(whole, dense_last_steps=2).num_steps == 40


@pytest.mark.parametrize("share", [0.1, "0.1", "10%", " 10 % "])
def test_dense_steps_as_a_share(share):
    attention = SolAttention.from_config(
        {"sol_attn_setting": {"dense_steps": share}, "infer_steps": 30}
    )
    assert [attention.is_dense(step) for step in range(4)] == [True, True, True, False]
    assert attention.is_dense(3, num_steps=31) and attention.is_dense(0, num_steps=1)
    assert SolAttention.from_config(attention.to_config()) == attention


def test_a_newer_version_is_refused():
    assert SolAttention.from_config({"version": 2, "tau": 2}).tau == 2
    with pytest.raises(ArgumentError, match=r"version is 3.*upgrade"):
        SolAttention.from_config({"version": 3})
