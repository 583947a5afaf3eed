"""The order, scale and rounding of outputs in the tables of a source, of a site and of a derived run."""

import json
import runpy

import numpy as np
import pandas as pd
import pytest
import scipy

import uqbench
from uqbench import UqbenchError
from uqbench.results.output_values import ReadOptions
from uqbench.sites.loading import load_site, load_source

pytestmark = pytest.mark.usefixtures("few_resamples")
NO_OPTIONS = ReadOptions()
BINARY_NAMES = ["benign", "malignant"]


def make_frame(seed, names, row_count=120, logit_scale=1.0):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(row_count) % len(names)
    logits = logit_scale * (rng.normal(size=(row_count, len(names))) + 2 * np.eye(len(names))[labels])
    frame = pd.DataFrame(scipy.special.softmax(logits, axis=1), columns=[f"p_{name}" for name in names])
    return frame.assign(label=np.array(names)[labels], patient=[f"h{seed}-{index:04}" for index in range(row_count)])


def number_outputs(frame, names):
    return frame.rename(columns={f"p_{name}": f"p_{index}" for index, name in enumerate(names)})


def predict_risks(run, **columns):
    cases = uqbench.predict(run, pd.DataFrame(columns))["predictions"]
    return [case["probabilities"]["malignant"] for case in cases]


@pytest.mark.parametrize("has_source_labels", [True, False])
@pytest.mark.parametrize("label_form", ["names", "numbers", "absent"])
def test_numbered_outputs_follow_the_columns_of_the_source(label_form, has_source_labels, capsys):
    names = ["normal", "benign", "malignant"]
    source = load_source(make_frame(0, names).drop(columns=[] if has_source_labels else "label"), NO_OPTIONS)
    frame = make_frame(1, names)
    site_frame = number_outputs(frame, names).drop(columns="label" if label_form == "absent" else [])
    if label_form == "numbers":
        site_frame["label"] = frame["label"].map(names.index)
    site = load_site(source, site_frame, NO_OPTIONS)
    np.testing.assert_allclose(site.prediction.probabilities, frame[[f"p_{name}" for name in source.traits.classes]])
    if label_form != "absent":
        assert [source.traits.classes[index] for index in site.labels] == frame["label"].tolist()
    assert "'p_0' is normal, 'p_1' is benign, 'p_2' is malignant" in " ".join("".join(capsys.readouterr()).split())


def test_two_numbered_outputs_are_ambiguous_if_the_source_starts_with_the_positive_class():
    source = load_source(make_frame(0, BINARY_NAMES[::-1]), NO_OPTIONS)
    frame = number_outputs(make_frame(1, BINARY_NAMES), BINARY_NAMES)
    with pytest.raises(UqbenchError, match="order is ambiguous"):
        load_site(source, frame.drop(columns="label"), NO_OPTIONS)
    np.testing.assert_allclose(load_site(source, frame, NO_OPTIONS).prediction.probabilities[:, 1], frame["p_1"])


@pytest.mark.parametrize(
    ("column", "convert", "options"),
    [
        ("prob", lambda risks: 100 * risks, {}),
        ("out", scipy.special.logit, {"logits": True, "probability_column": "out"}),
    ],
)
def test_a_derived_run_reads_a_table_on_the_scale_of_its_site(column, convert, options):
    site = make_frame(1, BINARY_NAMES)
    site = site[["label", "patient"]].assign(**{column: convert(site["p_malignant"])})
    run = uqbench.adapt(make_frame(0, BINARY_NAMES), site, uq="temperature", **options)
    risks = np.array([0.008, 0.003, 0.55, 0.6])
    expected = predict_risks(run, p_malignant=risks)
    assert predict_risks(run, prob_malignant_percent=100 * risks) == pytest.approx(expected)
    assert predict_risks(run, logit_benign=-scipy.special.logit(risks)) == pytest.approx(expected)
    for rows in (slice(0, 2), slice(2, 4), slice(0, 4)):
        assert predict_risks(run, **{column: convert(risks[rows])}) == pytest.approx(expected[rows])
    with pytest.raises(UqbenchError, match="holds probabilities"):
        predict_risks(run, **{column: np.linspace(0.1, 0.9, 30)})
    with pytest.raises(UqbenchError, match=r"scale of score .* is unknown"):
        predict_risks(run, score=risks)

    later = make_frame(2, BINARY_NAMES)
    later = later[["label", "patient"]].assign(**{column: convert(later["p_malignant"])})
    assert not uqbench.monitor(run, later)["drift"]
    with pytest.raises(UqbenchError, match=r"on which the run was adapted.*`uqbench adapt` on the original source"):
        uqbench.monitor(run, site)


def test_the_result_of_a_row_does_not_depend_on_other_rows():
    frames = [make_frame(seed, BINARY_NAMES).drop(columns="p_benign") for seed in (0, 1)]
    run = uqbench.adapt(*(frame.rename(columns={"p_malignant": "score"}) for frame in frames), uq="temperature")
    assert predict_risks(run, score=[0, *np.linspace(0.1, 0.9, 81)])[0] == predict_risks(run, score=[0])[0]
    assert predict_risks(run, score=np.linspace(0.6, 0.9, 30))[0] == predict_risks(run, score=[0.6])[0]
    with pytest.raises(UqbenchError, match="reads score as probabilities, and cannot read 55"):
        predict_risks(run, score=[0.8, 0.3, 55])


def test_the_score_command_takes_a_run(cli):
    run = uqbench.score(make_frame(0, BINARY_NAMES), keep=True)
    result = cli("score", str(run.run_dir))
    assert result.exit_code == 0, result.output


def test_columns_named_for_classes_are_not_their_own_labels():
    names = list(map(str, range(4)))
    frame = make_frame(0, names, logit_scale=2).rename(columns=lambda title: title.removeprefix("p_")).round(2)
    source = load_source(frame.rename(columns={"label": "y_true"}), NO_OPTIONS)
    assert not source.traits.findings
    assert source.validation.labels.tolist() == frame["label"].astype(int).tolist()


@pytest.mark.parametrize("names", [BINARY_NAMES, list("abcde")])
@pytest.mark.parametrize("decimals", [(20, 2), (2, 20), (4, 2)])
def test_rounding_is_not_drift(names, decimals):
    source = make_frame(0, names, 900, logit_scale=4).round(decimals[0])
    assert not uqbench.monitor(source, make_frame(1, names, 900, logit_scale=4).round(decimals[1]))["drift"]
    assert uqbench.monitor(source, make_frame(1, names, 900, logit_scale=2).round(decimals[1]))["drift"]


def test_the_exported_example_reads_rounded_probabilities_of_many_classes(capsys):
    names = list("abcdefghij")
    site = make_frame(1, names, 200).round(2)
    site.iloc[0, :10] = [0.13] + [0.1] * 9
    run = uqbench.adapt(make_frame(0, names, 200), site, uq="temperature")
    uqbench.export(run, "exported")
    site.rename(columns=str.upper).to_csv("site.csv", index=False, sep=";")
    expected = [case["probabilities"] for case in uqbench.predict(run, "site.csv")["predictions"]]
    capsys.readouterr()
    runpy.run_path("exported/example.py")["main"](["site.csv"])
    for case, probabilities in zip(json.loads(capsys.readouterr().out)["predictions"], expected, strict=True):
        assert case["probabilities"] == pytest.approx(probabilities, abs=1e-6)
