"""The status page in Chromium."""

import contextlib
import re
import shutil
import threading
import time

import numpy as np
import pytest

from data_directory import eventually, settings
from web import (
    HOSTILE_NAMES,
    READ_TOKEN,
    TOKEN,
    start_with_fronts,
    token_settings,
    web_node_fixture,  # noqa: F401
    with_tables,
    write_checkpoint,
)

pytestmark = pytest.mark.long


class Page:
    def __init__(self, driver):
        self.driver = driver
        self.run = driver.execute_script

    def open(self, url, state="serving"):
        self.driver.get(url)
        self.await_state(state)

    def await_state(self, state):
        eventually(lambda: self.text("#state") == state)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.run(script, selector)

    def text(self, selector):
        return " ".join(self.texts(selector))

    def column(self, body, number):
        return self.texts(f"#{body} td:nth-child({number})")

    def summary(self):
        texts = self.texts("#summary dt, #summary dd")
        return dict(zip(texts[::2], texts[1::2], strict=True))

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def complaints(self):
        """Exceptions, failed loads and breaches of the policy, since the last call."""
        return [entry["message"] for entry in self.driver.get_log("browser")]


@pytest.fixture(scope="module")
def chromium():
    from selenium import webdriver  # Only the long tests need it.

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in "headless", "no-sandbox", "disable-dev-shm-usage", "no-proxy-server":
        options.add_argument(f"--{flag}")
    # It can reach nothing but this machine.
    rules = "MAP rebound.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    options.add_argument(f"--host-resolver-rules={rules}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # With a path, Selenium does not look for a driver to download.
    service = webdriver.ChromeService(shutil.which("chromedriver") or "chromedriver")
    with webdriver.Chrome(options, service) as driver:
        yield driver


@pytest.fixture
def page(chromium):
    chromium.get("about:blank")
    chromium.set_window_size(1280, 900)
    page = Page(chromium)
    page.complaints()
    return page


@contextlib.contextmanager
def training(table, ids):
    stop = threading.Event()

    def train():
        while not stop.wait(0.01):
            table.push(ids, table.pull(ids))

    thread = threading.Thread(target=train)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_it_shows_a_cluster_and_the_loss_of_a_node(page, new_cluster, connect):
    cluster = new_cluster(3, durable=True, start=False)
    fronts = start_with_fronts(cluster)
    store = connect(cluster)
    store.create_table("even", 8).assign(np.arange(30_000), np.ones((30_000, 8)))
    store.create_table("skewed", 2, shards=1).assign(cluster["b"].ids(10), np.ones((10, 2)))
    checkpoint = store.checkpoint()

    page.open(f"http://{fronts[1].http}/")
    assert page.driver.title == "b · embank"
    assert page.column("nodes", 1) == ["a lead", "b", "c"]
    assert page.column("nodes", 3) == [node.address for node in cluster.nodes]
    assert page.column("tables", 1) == ["even", "skewed"]
    assert page.column("tables", 2) == ["30,000", "10"]
    assert page.column("tables", 9)[1] == "3 shards, with rows: 0; 10; 0"
    balances = [f"{table['balance']:.2f}" for table in store.status()["tables"].values()]
    assert page.column("tables", 10) == balances
    assert page.column("checkpoints", 3) == [str(checkpoint.version)]
    summary = page.summary()
    assert (summary["Version"], summary["Rows"]) == (str(store.version), "30,010")
    assert re.fullmatch(r"\d+ s ago", summary["Last checkpoint"])

    cluster["c"].kill()
    page.await_state("degraded")
    assert page.column("nodes", 2) == ["up", "up", "down"]
    assert "Node c is down" in page.text("#alerts")
    cluster.lead.kill()
    eventually(lambda: page.column("nodes", 2)[0] == "down")
    assert page.summary()["Last checkpoint"] == "\N{EN DASH}"
    assert page.complaints() == []


def test_the_plots_follow_the_load(page, web_node, connect):
    node = web_node()
    table = connect(node).create_table("t", 4)
    page.open(node.url)
    eventually(lambda: page.texts("#throughput b") == ["0", "0"])
    with training(table, np.arange(1000)):
        eventually(lambda: all(re.fullmatch(r"[\d.]+k", t) for t in page.texts("#throughput b")))
        time.sleep(2.5)
        # At most 100 calls a second, of 1,000 ids.
        assert all(float(text[:-1]) <= 101 for text in page.texts("#throughput b"))
        assert re.fullmatch(r"([\d.]+ [µm]s ?){4}", page.text("#latency b"))
        lengths = page.run(
            "return [...document.querySelectorAll('.plot .line')].map((e) => e.getTotalLength())"
        )
        assert [length > 0 for length in lengths] == [True] * 6
    eventually(lambda: page.texts("#throughput b") == ["0", "0"])
    assert not re.search(r"\d", page.text("#latency b"))
    assert page.complaints() == []


@pytest.mark.parametrize(
    ("fraction", "counts", "expected"),
    [(0.5, [0, 10, 0], 2), (0.99, [90, 10, 0], 2.8), (0.99, [1, 0, 9], 3), (0.5, [0, 0, 0], None)],
)
def test_quantiles(page, web_node, fraction, counts, expected):
    page.open(web_node().url)
    script = "return import('./traffic.js').then((module) => module.quantile(...arguments))"
    assert page.run(script, fraction, [1, 3], counts) == pytest.approx(expected)


def test_names_stay_text(page, web_node, connect):
    node = web_node(settings(node={"name": HOSTILE_NAMES[0]}))
    store = connect(node)
    markup = ["<img src=x onerror=alert(1)>", "&amp;", "constructor", "a\u202eb"]
    for name in HOSTILE_NAMES + markup:
        store.create_table(name, 1)
    page.open(node.url)
    escaped = {HOSTILE_NAMES[2]: r"new\nline\u{d}\u{9}\u{0}", "a\u202eb": r"a\u{202e}b"}
    expected = [escaped.get(name, name) for name in HOSTILE_NAMES + markup]
    assert sorted(page.column("tables", 1)) == sorted(expected)
    assert page.texts("#node-name") == page.column("nodes", 1) == HOSTILE_NAMES[:1]
    assert page.texts("body script, main img") == []
    assert page.complaints() == []


def test_thousands_of_tables_can_be_sorted_and_searched(page, web_node, connect):
    node = web_node(with_tables(f"table {number}" for number in range(5000)))
    connect(node).table("table 4321").assign([1], [[1.0]])
    page.open(node.url)
    assert page.text("#table-count") == "50 of 5,000"
    assert page.column("tables", 1)[:3] == ["table 4321", "table 0", "table 1"]
    page.find("#more").click()
    assert len(page.column("tables", 1)) == 100
    for first in "table 0", "table 4999":
        page.find("#table-headings button").click()
        assert page.column("tables", 1)[0] == first
    page.find("#filter").send_keys("LE 499")
    assert page.column("tables", 1) == [f"table {n}" for n in (*range(4999, 4989, -1), 499)]
    assert not page.find("#more").is_displayed()


def test_it_says_when_the_node_is_not_ready_or_away(page, web_node, tmp_path):
    flags = ["--follow", tmp_path / "data/checkpoints"]
    follower = web_node(flags=flags, ready=False)
    page.open(follower.url, "not ready")
    write_checkpoint(tmp_path / "data")
    page.await_state("serving")
    assert (page.summary()["Rows"], page.summary()["Lag"]) == ("3", "none")
    assert page.complaints() == []

    follower.close()
    page.await_state("away")
    assert "does not answer" in page.text("#alerts")
    web_node(flags=flags, http=follower.http)
    page.await_state("serving")
    assert page.text("#alerts") == ""
    eventually(lambda: page.texts("#throughput b") == ["0", "0"])


def test_a_browser_gives_the_token_as_a_password(page, web_node, tmp_path):
    node = web_node(token_settings(tmp_path) + with_tables(["t"]))
    page.open(f"http://anybody:{READ_TOKEN}@{node.http}/")
    assert page.column("tables", 1) == ["t"]
    assert TOKEN not in page.driver.page_source


def test_a_script_under_a_foreign_name_reads_nothing(page, web_node):
    node = web_node()
    # Unlike the page, this has no policy that would stop the script.
    page.driver.get(f"http://rebound.test:{node.endpoint[1]}/healthz")
    disguise = {"Via": "1.1 x", "Sec-Fetch-Mode": "cors", "User-Agent": "x", "Accept-Language": ""}
    script = "return fetch('/store.json', {headers: arguments[0]}).then((r) => r.status)"
    assert [page.run(script, headers) for headers in ({}, disguise)] == [403, 403]


def test_it_fits_a_phone_and_has_a_dark_theme(page, web_node):
    node = web_node(settings(node={"name": "n" * 100}) + with_tables(["x" * 255]))
    command = page.driver.execute_cdp_cmd
    phone = {"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": False}
    command("Emulation.setDeviceMetricsOverride", phone)
    try:
        page.open(node.url)
        assert page.run("return document.documentElement.scrollWidth") <= 360
        reds = []
        for scheme in "light", "dark":
            features = [{"name": "prefers-color-scheme", "value": scheme}]
            command("Emulation.setEmulatedMedia", {"features": features})
            colour = page.find("body").value_of_css_property("background-color")
            reds.append(int(re.search(r"\d+", colour)[0]))
        assert reds[0] > 200 > 50 > reds[1]
    finally:
        command("Emulation.clearDeviceMetricsOverride", {})
        command("Emulation.setEmulatedMedia", {})
