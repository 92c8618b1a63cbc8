"""The page in headless Chromium, opened from a file as a user opens it."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

from rljob.cli.results import write_report
from rljob.profiler.sweep import SweepFolder

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
HOSTILE = (
    '</script></div></details><script>window.pwned=1</script><img src=x onerror="window.pwned=1">\'"><!--'
    "<a href='x'>link</a> &lt; {{ 7 * 7 }} %{x} $x^2$ \u202e\u2028"
)
SPANS = [
    (process, phase, 1000 + 10 * step + start, 1000 + 10 * step + end)
    for step in range(30)
    for process, phase, start, end in [("producer 0", "generate", 0, 9), ("consumer 0", "backward", 6, 10)]
]


@pytest.fixture(scope="module")
def browser(missing):
    found = next(filter(None, map(shutil.which, ("chromium-headless-shell", "chromium", "google-chrome"))), None)
    path = found or missing("Chromium", "install Debian's chromium-headless-shell")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def report(browser, tmp_path):
    """`with report(*folders) as page`, which must say nothing on the console and ask for nothing."""

    @contextmanager
    def opened(*folders, **options):
        write_report(list(folders), file := tmp_path / "out/report.html")
        with browser.new_context(offline=True, **options) as context:
            page, complaints, requests = context.new_page(), [], []
            page.on("console", lambda message: complaints.append(message.text))
            page.on("pageerror", complaints.append)
            page.on("request", lambda request: requests.append(request.url))
            page.goto(file.as_uri())
            yield page
        assert (complaints, requests) == ([], [file.as_uri()])

    return opened


def drawn(page, title):
    """The hoverable lines of a chart, as Plotly holds them."""
    chart = page.locator("figure", has=page.get_by_text(title, exact=True)).locator(".chart")
    assert chart.locator(".scatterlayer .js-line").count()
    return chart.evaluate("chart => chart.data.filter(line => line.customdata)")


def test_a_run(report, run_folder, episode, tmp_path):
    rewards = [step / 32 for step in range(30)]
    agent = episode(1, "What is 2 + 2?", "Let me see.", answer=4)
    agent["messages"][-1]["tool_calls"] = [{"function": {"name": "python", "arguments": {"code": "2 + 2"}}}]
    agent["messages"] += [
        {"role": "tool", "name": "python", "content": "4"},
        {"role": "assistant", "content": "It is 4."},
    ]
    files = {"step-1": [episode(0, "Early?", "Yes")], "step-30": [episode(0, "What is 2 + 2?", "5"), agent]}
    extra = {2: {"grad_norm": None, "user/mine/avg": 7}}
    with report(run_folder(tmp_path / "sums", rewards, extra, files, SPANS)) as page:
        assert page.locator(".headline").all_inner_texts() == ["Yes: the reward rises", "Yes: no warning", "Generation"]
        [line] = drawn(page, "Reward")
        assert (line["x"], line["customdata"]) == (list(range(1, 31)), rewards)
        page.uncheck("#smooth")
        assert drawn(page, "Gradient norm")[0]["y"][:3] == [0.5, None, 0.5]
        page.select_option("#axis", "seconds")
        assert drawn(page, "Reward")[0]["x"][-1] == 300
        page.select_option("#stat", "user/mine/avg")
        assert page.evaluate("chosen.data[0].y") == [7]
        assert "rljob.stats" in page.inner_text("#meaning")

        assert page.locator(".timeline .ytick").all_text_contents() == ["producer 0", "consumer 0"]
        assert page.locator(".timeline .bars .point").count() == len(SPANS)

        best, worst = page.locator(".sample:visible .episode").all()
        turns = ["What is 2 + 2?", "Let me see.", 'python({"code": "2 + 2"})', "4", "It is 4."]
        assert best.locator(".message div").all_inner_texts() == turns
        assert worst.locator(".message div").last.inner_text() == "5"
        page.select_option("#sample", label="Step 1")
        assert "Early?" in page.inner_text(".sample:visible")


def test_runs_side_by_side_on_a_dark_phone(report, run_folder, tmp_path):
    short = run_folder(tmp_path / "short", training={"learningRate": 0.5})
    long = run_folder(tmp_path / "long", [0.5] * 2000, finished=False)
    empty = run_folder(tmp_path / "empty", [], finished=False)
    with report(short, long, empty, short, color_scheme="dark", viewport={"width": 390, "height": 800}) as page:
        assert page.locator(".run h1").all_inner_texts() == ["short", "long", "empty"]
        lines = drawn(page, "Reward")
        assert [(line["name"], line["x"][-1]) for line in lines] == [("short", 30), ("long", 2000)]
        assert lines[0]["line"]["color"] != lines[1]["line"]["color"]
        fields = page.locator("#settings td:first-child").all_inner_texts()
        assert fields == ["training.learningRate", "training.steps"]
        assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_seeds_are_a_mean_with_a_band(report, run_folder, tmp_path):
    def evaluation(mean):
        stats = {"reward/avg": mean, "reward/stderr": 0.05, "prompts": 9, "groups/failed": 0}
        return {f"eval/test/{part}{key}": value for part in ("", f"kind={HOSTILE}/") for key, value in stats.items()}

    def write(name, mean, steps=3, **training):
        return run_folder(tmp_path / name, [mean] * steps, {2: evaluation(mean)}, training=training)

    seeds = [write("seed-1", 0.2, seed=1), write("seed-2", 0.4, seed=2), write("seed-3", 0.9, steps=2, seed=3)]
    with report(*seeds, write("faster", 0.7, seed=4, learningRate=0.5)) as page:
        mean, other = drawn(page, "Reward")
        assert (mean["name"], mean["y"], other["name"]) == ("seed-*", pytest.approx([0.5, 0.5, 0.3]), "faster")
        assert mean["text"] == [" ± 0.21 (3 seeds)", " ± 0.21 (3 seeds)", " ± 0.10 (2 seeds)"]
        low, high = page.locator(".chart").first.evaluate("chart => chart.data.slice(0, 2).map(line => line.y[2])")
        assert (low, high) == pytest.approx((0.2, 0.4))
        assert page.locator(".overview td:nth-child(3)").all_inner_texts() == [
            "0.500 ± 0.208\nstep 2",
            "0.700 ± 0.050\nstep 2",
        ]
        assert page.locator(".scores .part").all_text_contents() == [f"test/kind={HOSTILE}"] * 2
        assert page.evaluate("window.pwned") is None


def test_a_run_that_has_only_begun(report, run_folder, tmp_path):
    location = run_folder(tmp_path / "new", [], finished=False)
    (tmp_path / "new/metrics.jsonl").unlink()
    with report(location) as page:
        assert page.locator(".headline").all_inner_texts() == ["Too early to tell", "No step yet", "No step yet"]


def test_text_stays_text(report, run_folder, episode, tmp_path):
    line = episode(1, HOSTILE, HOSTILE + "\ud83d", answer=HOSTILE, reward_parts={HOSTILE: 1, "b": 0})
    stats = {f"reward/{HOSTILE}/avg": 1, "reward/b/avg": 2, f"reward_errors/{HOSTILE}": 9, "__proto__": 1}
    folder = tmp_path / "<img src=x onerror='window.pwned=1'>"
    data = {"systemPrompt": HOSTILE}
    run_folder(
        folder, [0.5] * 3, dict.fromkeys((1, 2, 3), stats), {"step-1": [line]}, [(HOSTILE, HOSTILE, 1, 2)], data=data
    )
    with report(str(folder)) as page:
        assert page.inner_text("h1") == folder.name
        assert page.locator(".message div").all_text_contents() == [HOSTILE, HOSTILE + "\\ud83d"]
        assert HOSTILE in page.locator(".tile.bad").text_content()
        labels = page.locator(".legendtext, .timeline .ytick").all_text_contents()
        assert labels.count(HOSTILE) == 3
        page.select_option("#stat", f"reward/{HOSTILE}/avg")
        page.locator("#chosen").hover(force=True)
        assert HOSTILE in page.locator("#chosen .hoverlayer .legendtext").text_content()
        assert page.locator("main :is(img, a, script)").count() == 0
        assert page.evaluate("window.pwned") is None


def test_a_sweep(report, tmp_path):
    workload = {"model": "small", "dataset": "sums", "algorithm": "grpo", "prompts_per_step": 8}
    layouts = [{"tensor": 2}, {"data": 2}, {"pipeline": 2}, {"sequence": 2}]
    setups = [
        workload | {"id": str(number), "phase": "train", "layout": layout, "max_tokens_per_microbatch": 2048}
        for number, layout in enumerate(layouts)
    ]
    timing = {"seconds": 2, "seconds_std": 0.1, "peak_memory_bytes": 2**30}
    outcomes = [timing | {"tokens_per_second": 900}, timing | {"tokens_per_second": 1500}]
    outcomes.append({"failure": "out_of_memory", "error": HOSTILE})

    def choice(layout, seconds):
        role = {"replicas": 1, "gpus": 2, "layout": layout, "seconds": seconds}
        rest = {"maxTokensPerMicrobatch": 2048, "stepSeconds": seconds, "overlapped": True, "extrapolated": False}
        return {"producers": role | {"layout": {"data": 2}}, "consumers": role, **rest}

    choices = [choice(layouts[1], 12), choice(layouts[0], 20)]
    summary = {"finished": True, "left_out": [setups[3] | {"reason": "Too short."}], "no_recommendation": None}
    ranking = [{"rank": rank, **workload, **each} for rank, each in enumerate(choices, 1)]
    done, begun = SweepFolder(str(tmp_path / "done")), SweepFolder(str(tmp_path / "begun"))
    done.write_plan(summary | {"ranking": ranking, "recommendation": choices[0]}, setups[:3])
    done.write_results(setup | outcome for setup, outcome in zip(setups, outcomes, strict=False))
    nothing = {"finished": False, "left_out": [], "ranking": [], "recommendation": None, "no_recommendation": "Wait."}
    begun.write_plan(nothing, setups[:3])

    with report(str(done.root), str(begun.root)) as page:

        def column(table, number):
            return page.locator(f".{table} td:nth-child({number})").all_text_contents()

        progress = ["Finished: 2 of 3 setups measured", "Unfinished: 0 of 3 setups measured"]
        assert page.locator("header .faint").all_inner_texts() == progress
        headlines = ["12 s a step, predicted", *["1 pod of 2 accelerators"] * 2, "None"]
        assert page.locator(".headline").all_inner_texts() == headlines
        assert column("ranking", 7) == ["12 s", "20 s"]
        assert (column("measured", 2), column("measured", 6)) == (["data 2", "tensor 2"], ["1,500", "900"])
        assert (column("unmeasured", 5), column("unmeasured", 6)) == (
            ["out of memory", "left out"],
            [HOSTILE, "Too short."],
        )
