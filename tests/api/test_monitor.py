"""`uqbench monitor`, from its input to its sentences."""

import shlex
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from prediction_tables import make_calibrated_table, make_findings_table
from scipy.special import softmax
from support import save_image

import uqbench
from uqbench import UqbenchError


def make_site(row_count, seed=1, **arguments):
    table = make_calibrated_table(row_count, seed, **arguments).drop(columns="label")
    return table.assign(patient="site-" + table["patient"])


def list_moved(result):
    return {(measure["kind"], measure["subject"]) for measure in result["measures"] if measure["drift"]}


@pytest.fixture
def source():
    make_calibrated_table(400).to_csv("source.csv", index=False)
    return "source.csv"


def test_drift_is_described_with_its_direction_and_size_and_the_next_command(cli, source):
    site = make_site(60, mean=3).rename(columns={"patient": "who"})
    site.to_csv("new site.csv", index=False)
    arguments = [source, "new site.csv", "--patient-column", "who"]
    result = cli.json("monitor", *arguments)
    assert result["drift"] is True
    assert result["p_value"] < 0.001
    assert result["site"]["n_groups"] == 60
    assert shlex.split(result["next_command"]) == ["uqbench", "adapt", *arguments]
    assert "site-P" not in str(result)

    before = pd.read_csv(source)["p_malignant"]
    after = site["p_malignant"]
    text = cli("monitor", *arguments).stdout
    assert f"The mean probability of malignant rose from {before.mean():.3f} to {after.mean():.3f}." in text
    assert f"predicted malignant rose from {(before > 0.5).mean():.1%} to {(after > 0.5).mean():.1%}." in text
    assert all(sentence in text for sentence in [*result["statements"], result["next_command"]])


def test_no_drift_is_not_called_safe(cli, source):
    make_site(200).to_csv("site.csv", index=False)
    result = cli.json("monitor", source, "site.csv")
    assert (result["drift"], result["next_command"], list_moved(result)) == (False, None, set())
    text = cli("monitor", source, "site.csv").stdout
    assert text.startswith("No drift was detected")
    assert "does not show that the model is accurate" in text
    assert not any(word in text for word in ("safe", "adapt", " rose ", " fell ", "no patient ids"))


def test_alpha_changes_the_verdict_and_not_the_p_value(source):
    site = make_site(60, mean=2)
    p_value = uqbench.monitor(source, site)["p_value"]
    results = [uqbench.monitor(source, site, alpha=p_value * factor) for factor in (1.01, 0.99)]
    assert [(result["drift"], result["p_value"]) for result in results] == [(True, p_value), (False, p_value)]
    assert results[0]["next_command"] == "uqbench adapt source.csv SITE"


def test_overconfidence_with_the_same_class_mix_is_detected(source):
    result = uqbench.monitor(source, make_site(150, deviation=9))
    assert list_moved(result) == {("uncertainty", None), ("tails", "malignant")}
    assert any(sentence.startswith("The mean uncertainty (entropy) fell") for sentence in result["statements"])
    assert any("outlying probabilities of malignant rose" in sentence for sentence in result["statements"])


def test_only_the_finding_that_moved_is_named():
    site = make_findings_table(100, 3, seed=1).filter(like="p_")
    site["p_F1"] **= 4
    result = uqbench.monitor(make_findings_table(300, 3), site)
    assert {subject for _, subject in list_moved(result)} == {"F1"}
    assert any(sentence.startswith("The mean probability of F1 fell") for sentence in result["statements"])
    assert any(sentence.startswith("The site has no patient ids") for sentence in result["statements"])


def test_many_classes_give_a_short_table_with_the_class_that_moved(cli):
    logits = np.random.default_rng(0).standard_normal((2, 200, 20))
    logits[1, :, 17] += 1.5
    for name, values in zip(("a.csv", "b.csv"), logits, strict=True):
        pd.DataFrame(softmax(values, 1), columns=[f"p_c{index}" for index in range(20)]).to_csv(name, index=False)
    lines = cli("monitor", "a.csv", "b.csv").stdout.splitlines()
    rows = [line for line in lines if line.startswith(("Mean ", "Share "))]
    assert len(rows) == 12
    assert any(row.startswith("Mean probability of c17") and row.split()[-1] == "yes" for row in rows)


def test_too_few_patients_and_invalid_options_are_rejected(source):
    site = make_site(90)
    with pytest.raises(UqbenchError, match="too few patients to test for drift: 9; expected at least 10"):
        uqbench.monitor(source, site.assign(patient=[f"site-{index % 9}" for index in range(90)]))
    with pytest.raises(UqbenchError, match=r"validation set of .* too few patients"):
        uqbench.monitor(make_calibrated_table(9), site)
    for alpha in (0, 1, float("nan")):
        with pytest.raises(UqbenchError, match="alpha is"):
            uqbench.monitor(source, site, alpha=alpha)
    with pytest.raises(UqbenchError, match=r"train\.epochs does not apply"):
        uqbench.monitor(source, site, settings={"train.epochs": 1})


def test_tables_need_no_torch(source):
    make_site(20).to_csv("site.csv", index=False)
    code = "import sys, uqbench; uqbench.monitor('source.csv', 'site.csv'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_run_tests_features_of_unlabelled_images(toy, few_resamples):
    run = toy(settings={"data.patients": 200, "data.each": 1}, epochs=1)
    rng = np.random.default_rng(0)
    for index in range(30):
        save_image(f"site/{index}.png", rng.integers(0, 256, (28, 28), dtype=np.uint8))
    result = uqbench.monitor(run, "site", device="cpu")
    assert ("features", None) in list_moved(result)
    assert shlex.split(result["next_command"]) == ["uqbench", "adapt", str(run.run_dir), "site"]
    assert "in the validation set of fold 0" in result["statements"][0]
    assert not uqbench.monitor(run, "test", device="cpu")["drift"]
