"""report.html of a sweep of 40 trials, in a real browser."""

import shutil

import numpy as np
import pytest
from folders import trained, without_figures
from selenium import webdriver
from selenium.webdriver.common.keys import Keys

from fedrbn_ray import api
from fedrbn_ray.reporting.report import write_report
from fedrbn_ray.reporting.results import gather

DOMAIN, CLASS = "<img src=x onerror=alert(1)>", "<!--<script>&amp;"
NAME = "</script><b>Ours</b>"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromedriver"), reason="no chromedriver"),
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    (data := tmp_path_factory.mktemp("page") / "data").mkdir()
    rng, labels = np.random.default_rng(0), np.array([CLASS, "b"] * 20)
    for name in (DOMAIN, "plain"):
        images = rng.integers(200, size=(40, 8, 8, 3), dtype=np.uint8)
        images[::2] += 50
        np.savez(data / f"{name}.npz", images=images, labels=labels)
    space = "method: [fatbn, fatavg]\nlr: [0.001, 0.01, 0.1, 2e-5, 0.3]\nseed: " + str([*range(4)])
    flags = {"rounds": 2, "eval_every": 1, "users_per_domain": 2, "attack_steps": 1}
    run = trained(
        data.parent / "run", space, data=str(data), image_size=8, example_images=6, **flags
    )
    with without_figures():
        write_report(gather([run], [("fatbn", NAME)], ()))
    return run


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # It can resolve no name, so it reaches nothing.
    for flag in (
        "headless",
        "no-sandbox",
        "disable-dev-shm-usage",
        "host-resolver-rules=MAP * ~NOTFOUND",
    ):
        options.add_argument(f"--{flag}")
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as driver:
        yield driver


@pytest.fixture
def page(browser, run, tmp_path):
    browser.get(shutil.copy(run / "report.html", tmp_path / "alone.html").as_uri())
    yield browser
    assert not browser.get_log("browser")  # No error, and no request that was refused.


def rows(page, table):
    script = """const [head, ...rows] = [...document.getElementById(arguments[0]).rows]
        .filter(row => !row.hidden).map(row => [...row.cells].map(cell => cell.textContent));
        return rows.map(row => Object.fromEntries(row.map((text, k) => [head[k], text])))"""
    return page.execute_script(script, table)


def click(page, xpath):
    element = page.find_element("xpath", xpath)
    page.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
    element.click()


def tick(page, *trials):
    for trial in trials:
        click(page, f"//input[@aria-label='compare {trial}']")


def test_headings_sort_numbers_as_numbers(page, run):
    assert len(rows(page, "trials")) == 40
    ra = sorted(api.load_results(run)["ra"], reverse=True)
    for expected in (ra, ra[::-1]):
        click(page, "//table[@id='trials']//button[.='RA']")
        assert [float(row["RA"]) for row in rows(page, "trials")] == pytest.approx(
            expected, abs=0.051
        )
    click(page, "//table[@id='trials']//button[.='lr']")
    assert [row["lr"] for row in rows(page, "trials")[::8]] == [
        "2e-05",
        "0.001",
        "0.01",
        "0.1",
        "0.3",
    ]


def test_the_filter_takes_words_and_conditions(page, run):
    high = int((api.load_results(run)["val_sa"] > 60).sum())
    box = page.find_element("id", "filter")
    counts = {
        "FATAvg": 20,
        "fatavg lr = 0.1": 4,
        "lr<0.05 seed>=2": 12,
        "val_sa>60": high,
        "((": 0,
    }
    counts["ε=8/255 rounds=2"] = 40
    for words, count in counts.items():
        box.send_keys(Keys.CONTROL, "a")
        box.send_keys(words)
        assert len(rows(page, "trials")) == count
        assert page.find_element("id", "count").text == f"{count} of 40"


def test_two_trials_are_compared_by_curves_users_and_images(page, run):
    a, b = "fatbn_lr=0.1_seed=3", "fatavg_lr=0.3_seed=3"
    tick(page, a, "fatbn_lr=0.01_seed=0", b)  # A third takes the second's place.
    assert len(page.find_elements("css selector", "input:checked")) == 2
    overview = {row[""]: row for row in rows(page, "overview")}
    assert (overview["lr"]["A"], overview["lr"]["B"]) == ("0.1", "0.3") and "seed" not in overview
    stored = api.load_run(run)
    for side, trial in {"A": a, "B": b}.items():
        sa = stored.users.set_index("trial")["sa"][trial]
        assert [float(row[f"SA {side}"]) for row in rows(page, "users")] == pytest.approx(
            [*sa], abs=0.051
        )
        dots = page.find_elements("css selector", f"#curves svg:first-child .{side} title")
        drawn = [float(dot.get_attribute("textContent").split()[-1]) for dot in dots]
        assert drawn == pytest.approx(
            [*stored.rounds.set_index("trial")["val_ra"][trial]], abs=0.01
        )
    script = """return [...document.querySelectorAll('canvas')]
        .map(canvas => [...canvas.getContext('2d').getImageData(0, 0, 8, 8).data])"""
    shown = np.reshape(page.execute_script(script), (2, 4, 3, 8, 8, 4))[..., :3]
    with np.load(run / "trials" / b / "outcomes.npz") as file:
        assert (shown[1, :, 0] == file["example_clean"]).all()
        assert (shown[1, :, 1] == file["example_attacked"]).all()
    tick(page, a, b)
    assert not page.find_element("id", "comparison").text


def test_names_stay_text(page):
    tick(page, "fatbn_lr=0.1_seed=3", "fatavg_lr=0.3_seed=3")
    text = page.find_element("id", "comparison").text
    assert DOMAIN in text and CLASS in text and NAME in text
    assert not page.find_elements("css selector", "img, td b, #comparison b")
    assert len(page.find_elements("css selector", "script")) == 2
