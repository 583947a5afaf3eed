"""The interactive leaderboard page, in a browser."""

import shutil
from pathlib import Path

import pytest
from in_browser import open_page, requires_chromium
from support import ROOT

import uqbench
from uqbench.leaderboards import boards, tables

PAGE = ROOT / "leaderboards/index.html"
pytestmark = [pytest.mark.slow, requires_chromium]


def get_displayed_rows(page):
    """Return the rank label, the method and whether it is tied, for each row of the main table."""
    script = """rows => rows.map(
        row => [row.cells[0].innerText, row.cells[1].firstChild.textContent, row.className === 'tied']
    )"""
    return page.eval_on_selector_all("#board tbody tr", script)


def test_ranks_follow_the_metric_and_survive_a_filter():
    shutil.copytree(PAGE.parent, "leaderboards")
    _, records_by_board = boards.rebuild_leaderboards(Path.cwd())
    with open_page(PAGE) as page:
        titles = page.locator("[name=board] option").all_inner_texts()
        assert len(set(titles)) == len(titles) == len(records_by_board)
        name = page.input_value("[name=board]")
        for metric, title in {"accuracy": "Accuracy", "ece": "ECE"}.items():
            page.get_by_role("button", name=title, exact=True).click()
            rows = boards.build_leaderboard(name, records_by_board[name], metric)["rows"]
            assert sorted(get_displayed_rows(page)) == sorted(
                [tables.format_rank(row, metric), row["uq"], bool(row["tied"])] for row in rows
            )
            values = [float(text.split()[0]) for text in page.locator("td.score").all_inner_texts()]
            assert values == sorted(values, reverse=metric == "accuracy")
        assert "lower is better" in page.inner_text("#metric-description")
        unfiltered_rows = get_displayed_rows(page)
        page.select_option("[name=uq]", "softmax")
        page.reload()
        assert get_displayed_rows(page) == [row for row in unfiltered_rows if row[1] == "softmax"]


@pytest.mark.parametrize(("width", "scheme"), [(390, "dark"), (1280, "light")])
def test_table_fits_the_viewport_in_both_colour_schemes(width, scheme):
    with open_page(PAGE, width, scheme) as page:
        for name in page.eval_on_selector_all("[name=board] option", "options => options.map(option => option.value)"):
            page.select_option("[name=board]", name)
            assert page.evaluate("document.querySelector('#board').getBoundingClientRect().right") <= width
        background_colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (background_colour == "rgb(255, 255, 255)") == (scheme == "light")


def test_shift_set_is_ranked_and_plotted_against_test_set(toy):
    for uq in ("softmax", "temperature"):
        toy(uq, shift=True, settings={"sets.shifts": "noise"})
    with open_page(Path("leaderboards/index.html").resolve()) as page:
        page.select_option("[name=set]", "shift")
        rows = uqbench.leaderboard(on="shift")[0]["rows"]
        scores = [text.split()[0] for text in page.locator("td.score").all_inner_texts()]
        assert scores == [f"{row['metrics']['augrc']['value']:.3f}" for row in rows]
        assert "AUGRC on the internal test set" in page.locator("#charts").text_content()


def test_training_fractions_are_joined_in_a_curve(toy):
    for fraction in (0.25, 1):
        toy(settings={"train.fraction": fraction})
    with open_page(Path("leaderboards/index.html").resolve()) as page:
        curve = page.locator("figure", has_text="Fraction of the training data")
        assert curve.locator("circle").count() == 2
        assert curve.locator("polyline").count() == 2  # The axes, and the entry's line.
