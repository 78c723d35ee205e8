"""Items in the shapes of published benchmarks, planted in pages as the web shows them. The items are made up."""

import csv
import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lmprep_common.api as lm
from lmprep_common.reading.docs import Docs
from support import (
    TINY,
    TINY_FILE,
    copy_of,
    ids_of,
    manifest_of,
    megatron_documents,
    real_texts,
    run,
    write_jsonl,
)

LONG = "Which property of a mineral can be found by rubbing it across an unglazed porcelain tile?"
EIGHT = "who wrote the ballad of the copper heron"
SHORT = "Which animal sheds antlers?"
CHOICES = ["red deer", "sea otter", "barn owl", "field mouse"]
LETTERED = "(A) red deer (B) sea otter (C) barn owl (D) field mouse"
TEXTS_AND_LABELS = [{"text": text, "label": label} for text, label in zip(CHOICES, "ABCD", strict=True)]
MULTIPLE_CHOICE = {
    "arc": {"id": "Mercury_71", "question": {"stem": SHORT, "choices": TEXTS_AND_LABELS}, "answerKey": "A"},
    "arc on the hub": {"id": "x", "question": SHORT, "choices": {"text": CHOICES, "label": list("ABCD")}},
    "labels first": {"choices": [dict(reversed(choice.items())) for choice in TEXTS_AND_LABELS], "question": SHORT},
    "mmlu": {"question": SHORT, "subject": "high_school_biology", "choices": CHOICES, "answer": 0},
    "columns": {"Question": SHORT, **dict(zip("ABCD", CHOICES, strict=True)), "Answer": "A"},
    "columns backwards": {**dict(zip("dcba", CHOICES[::-1], strict=True)), "QUESTION": SHORT},
    "numbered": {"question": SHORT, **{f"option_{number}": text for number, text in enumerate(CHOICES)}},
    "big-bench": {"input": SHORT, "target_scores": dict.fromkeys(CHOICES, 0)},
    "bbh": {"input": f"{SHORT}\nOptions:\n{LETTERED.replace(' (', chr(10) + '(')}", "target": "(A)"},
    "row": [SHORT, *CHOICES, "A"],
}


def check(pages, files="items.jsonl", **keys):
    """The place of the item that each page holds, or None; and what the manifest would say."""
    step = lm.decontaminate(lm.TokenSettings(decontaminate=str(Path(files).resolve()), output_dir="out", **keys))
    places = [None] * len(pages)
    for drop in step(Docs.of(pages)).dropped:
        for number, place in zip(drop.numbers.tolist(), drop.details, strict=True):
            places[number] = place
    recipe = type("Recipe", (), {})()
    step.fill_recipe(recipe)
    return places, recipe.decontaminated


def found(pages, files="items.jsonl", **keys):
    return [place is not None for place in check(pages, files, **keys)[0]]


def write_lines(records):
    Path("items.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.mark.parametrize("shape", MULTIPLE_CHOICE)
def test_a_short_question_is_found_with_its_choices_wherever_the_labels_stand(shape):
    write_lines([MULTIPLE_CHOICE[shape], {"question": LONG}])
    shown = [
        f"{SHORT} {LETTERED}",
        f"Quiz 3. {SHORT}\na. red deer\nb. sea otter\nc. barn owl\nd. field mouse\nNext",
        f"{SHORT} 1) red deer 2) sea otter 3) barn owl 4) field mouse",
        f"{SHORT} red deer (A), sea otter (B), barn owl (C), field mouse (D)",
        f"{SHORT}\nOptions: {LETTERED}",
        f"{SHORT}\n* " + "\n* ".join(CHOICES),
    ]
    clean = [SHORT, f"{SHORT} The red deer does.", "We saw: " + ", ".join(CHOICES)]
    assert check(shown + clean)[0] == ["items.jsonl, line 1"] * len(shown) + [None] * len(clean)


def test_from_eight_words_up_an_item_or_its_question_is_matched_whole(caplog):
    long_answer = "the president of the united states of america"
    write_lines(
        [
            {"question": EIGHT, "answer": [long_answer]},
            {"q": "when did the lantern guild close", "answers": ["in 1921", "late 1921"]},
            {"question": "who built the lantern guild", "answer": ["Ada Voss"]},
            "Yes.",
            {"id": "a-b-c-d-e-f-g-h", "text": "Thank you."},
            {"id": 7, "source": "a heron stood quite still beside the old weir"},
        ]
    )
    pages = {
        f"Ever asked: {EIGHT.title()}? We know.": True,
        EIGHT.rpartition(" ")[0]: False,
        f"She met {long_answer} today.": False,
        "When did the Lantern Guild close? In 1921.": True,
        "Q: When did the Lantern Guild close?\nA: Late 1921": True,
        "When did the Lantern Guild close? Answer: in 1921": True,
        "When did the Lantern Guild close? No one knows.": False,
        "Who built the Lantern Guild? Answer: Ada Voss": False,
        "Yes. Thank you.": False,
        "A heron stood quite still beside the old weir!": True,
        "A heron stood quite still beside the old mill.": False,
    }
    places, facts = check(list(pages))
    assert [place is not None for place in places] == list(pages.values())
    assert (facts.items, facts.short_places) == (6, [f"items.jsonl, line {line}" for line in (3, 4, 5)])
    assert "3 of 6 evaluation items cannot match" in caplog.text and "items.jsonl, line 3" in caplog.text
    assert found(["Who built the Lantern Guild? Ada Voss"], min_item_words=7) == [True]
    assert found([EIGHT], decontaminate_as="strings") == [False]


def test_a_question_of_few_but_long_words_is_matched_whole():
    question = " ".join(f"{letter}ntidisestablishmentarianism" for letter in "abcdefghi")
    write_lines([{"question": question}])
    assert found([question, question.rpartition(" ")[0]]) == [True, False]


def test_items_that_are_all_too_short_are_refused():
    write_lines(["Yes.", "No."])
    with pytest.raises(lm.UserError, match=r"none could match\. Lower min_item_words"):
        check(["Yes."])


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("content", "path"),
    [
        ({"canary": "not for training", "examples": [{"input": LONG}, {"input": EIGHT}]}, "examples[1]"),
        ({"version": 1, "anything": [{"s": LONG}, {"s": EIGHT}]}, "anything[1]"),
        ({"questions": [LONG, EIGHT]}, "questions[1]"),
        ({"101": {"QUESTION": LONG}, "102": {"QUESTION": EIGHT}}, "102"),
        ({"data": [{"qas": [{"question": LONG}, {"question": EIGHT}]}]}, "data[0].qas[1]"),
    ],
)
def test_each_example_in_one_object_is_an_item(content, path, indent):
    Path("task.json").write_text(json.dumps(content, indent=indent))
    (place, _, clean), facts = check([EIGHT, LONG, "not for training"], "task.json")
    assert place.startswith("task.json") and place.endswith(f", {path}")
    assert (clean, facts.items, facts.too_short) == (None, 2, 0)


def test_keys_apply_within_examples_and_a_shared_passage_still_counts():
    passage = "The weir was rebuilt in stone after the great flood had carried off both of its wooden gates."
    Path("task.json").write_text(json.dumps({"passage": passage, "examples": [{"input": EIGHT, "target": LONG}]}))
    pages = [passage, EIGHT, LONG]
    assert found(pages, "task.json") == [True, True, True]
    assert found(pages, "task.json", decontaminate_keys=["input"]) == [False, True, False]
    assert found(pages, "task.json", decontaminate_keys=["examples"]) == [False, True, True]


def test_a_system_message_is_not_a_question():
    system = "You are a helpful assistant who answers every question."
    messages = [{"role": "system", "content": system}, {"role": "user", "content": EIGHT}]
    write_lines([{"messages": messages}, {"prompt": messages}])
    assert found([system, EIGHT]) == [False, True]


@pytest.mark.parametrize("title", [[], [["Quiz"], [], ["Source", "our club"]]])
@pytest.mark.parametrize("header", [[], [["question", "A", "B", "C", "D", "answer"]]])
def test_a_table_with_or_without_a_header(header, title):
    rows = [["Which vitamin heals scurvy soonest?", "A", "B", "C", "C", "A"], [SHORT, *CHOICES, "A"]]
    with open("test.csv", "w", newline="") as file:
        csv.writer(file).writerows(title + header + rows)
    pages = [
        "Which vitamin heals scurvy soonest? 1. A 2. B 3. C 4. C",
        f"{SHORT} {LETTERED}",
        "question A B C D answer",
    ]
    places, facts = check(pages, "test.csv")
    assert [place is not None for place in places] == [True, True, False]
    assert facts.items - facts.too_short == 2


@pytest.mark.parametrize(
    "row",
    [
        ["下列关于古代灯塔的说法中正确的一项是", "甲", "乙", "丙", "丁", "A"],
        ["最大的行星是", "火星", "木星", "金星", "地球", "B"],
        ["Largest known planet", "Mars", "Jupiter", "Venus", "planet Earth", "B"],
    ],
)
def test_a_first_row_that_is_long_enough_to_be_found_is_no_header(row):
    with open("test.csv", "w", newline="") as file:
        csv.writer(file).writerows([row, [SHORT, *CHOICES, "A"]])
    assert found([" ".join(row[:-1]), f"{SHORT} {LETTERED}", "another page"], "test.csv") == [True, True, False]


def test_planted_items_are_all_found_in_web_pages_and_no_clean_page_is_dropped(real_data):
    generator = random.Random(0)
    pages = real_texts(real_data, "web")
    common = [word for word in " ".join(pages[:30]).split() if word.isascii() and word.isalpha()]

    def phrase(fewest, most):
        return " ".join(generator.choices(common, k=generator.randint(fewest, most)))

    shown = []
    files = {"nq": [], "arc": [], "mmlu": [], "bbh": []}
    for _ in range(50):
        question, answer = phrase(6, 12), phrase(2, 3)
        files["nq"].append({"question": question, "answer": [answer, phrase(1, 2)]})
        shown.append(f"{question.capitalize()}? {answer}.")
        for name in ("arc", "mmlu", "bbh"):
            question, choices = phrase(4, 20) + "?", [phrase(1, 4) for _ in "ABCD"]
            labelled = list(zip("ABCD", choices, strict=True))
            text = question + "".join(f"\n({label}) {choice}" for label, choice in labelled)
            shown.append(text)
            nested = {"stem": question, "choices": [{"text": choice, "label": label} for label, choice in labelled]}
            shapes = {
                "arc": {"id": "Mercury_7", "question": nested, "answerKey": "B"},
                "mmlu": {"question": question, "subject": "law", "choices": choices, "answer": 1},
                "bbh": {"input": text.replace("\n(A)", "\nOptions:\n(A)"), "target": "(B)"},
            }
            files[name].append(shapes[name])
    write_jsonl("evals/nq-dev.jsonl", files["nq"])
    write_jsonl("evals/arc-test.jsonl", files["arc"])
    pq.write_table(pa.Table.from_pylist(files["mmlu"]), "evals/mmlu-train.parquet")
    Path("evals/bbh.json").write_text(json.dumps({"canary": "keep out", "examples": files["bbh"]}))

    planted = generator.sample(range(len(pages)), len(shown))
    for number, text in zip(planted, shown, strict=True):
        middle = len(pages[number]) // 2
        pages[number] = f"{pages[number][:middle]}\n{text}\n{pages[number][middle:]}"
    places, facts = check(pages, "evals")
    assert [number for number, place in enumerate(places) if place] == sorted(planted)
    assert (facts.items, facts.too_short) == (200, 0)


def test_items_in_any_format_are_found_and_named():
    items = [" ".join(f"w{number}x{word}" for word in range(14)) for number in range(7)]
    halves = [(item[: item.index(" ", 30)], item[item.index(" ", 30) :]) for item in items]
    chinese = "下列哪一项是这座小城最古老的石桥，请选择正确答案。"
    filler = [{"q": f"Too short {number}"} for number in range(300)]
    write_jsonl("evals/a.jsonl", [*filler, {"n": 1, "q": halves[0][0], "more": {"choices": [halves[0][1]]}}, LONG])
    pq.write_table(pa.table({"q": ["no", halves[1][0]], "choices": [[], [halves[1][1]]]}), "evals/b.parquet")
    with open("evals/c.csv", "w", newline="") as file:  # without a header
        csv.writer(file).writerows(halves[2:4])
    Path("evals/d.txt").write_text(f"{items[4]}\n\n{chinese}\n", "utf-8")
    Path("evals/e.json").write_text(json.dumps([{"q": items[5].replace(" ", " &amp; ")}], indent=1))
    planted = {
        items[0]: "a.jsonl, line 301",
        LONG.upper().replace(" ", "\n"): "a.jsonl, line 302",
        items[1]: "b.parquet, row 2",
        items[2]: "c.csv, first row",
        items[3]: "c.csv, row 2",
        items[4]: "d.txt, line 1",
        chinese.replace("，", "\n"): "d.txt, line 3",
        items[5]: "e.json, element 1",
    }
    clean = [items[6], " ".join(items[0].split()[:12]), " ".join(items[0].split()[12:])]
    places, facts = check([*(f"See: {text} (end)" for text in planted), *clean], "evals", ftfy=True)
    assert places == [*planted.values(), None, None, None]
    assert (facts.too_short, facts.items, len(facts.short_places)) == (301, 309, 100)


def test_keys_choose_the_items_text_and_mistakes_are_refused():
    start, end = LONG.split(" by ")
    write_lines([{"a": {"text": f"by {end}"}, "id": "x-1", "q": start}])
    Path("broken.jsonl").write_text('{"q": "a"}\n{"q": \n')
    Path("ragged.csv").write_text("question,answer\nWho, then?,She\n")
    tail = LONG.partition(" ")[2]
    assert found([tail]) == [False]
    assert found([tail], decontaminate_keys=["q", "a.text"]) == [True]
    for mistake, message in [
        ({"decontaminate_keys": ["q", "answer"]}, "no item has the key 'answer'"),
        ({"decontaminate_keys": ["question"]}, "Its keys are a, id, q"),
        ({"files": "nowhere"}, "No input files at .*nowhere. decontaminate= takes"),
        ({"files": "broken.jsonl", "on_bad_record": "skip"}, "broken.jsonl, line 2: broken JSON"),
        ({"files": "ragged.csv"}, "ragged.csv, row 2 has 3 fields"),
        ({"ngram": 50, "decontaminate_as": "strings"}, "Lower ngram"),
    ]:
        with pytest.raises(lm.UserError, match=message):
            check([LONG], **mistake)


def test_the_step_may_stand_before_a_scripts_own_edit():
    write_lines([LONG])
    write_jsonl("in.jsonl", [f"{LONG} Edited away.", "Clean."])

    def build_job(settings):
        edit = lm.each(lambda text, fields: text[:6])
        steps = [lm.decontaminate(settings), edit, lm.encode(lm.tokenizer(settings))]
        return lm.job(lm.read(settings), steps, lm.Megatron("corpus"))

    keys = {"input": "in.jsonl", "workers": 0, "tokenizer.path": str(TINY_FILE)}
    assert len(lm.run(lm.TokenSettings, build_job, output_dir="a", decontaminate="items.jsonl", **keys)) == 1
    assert len(lm.run(lm.TokenSettings, build_job, output_dir="b", **keys)) == 2


def test_a_script_that_writes_text_obeys_the_key_too():
    run("prepare_openwebtext", "workers=0", "output_dir=all")
    write_lines([sorted(Path("all").glob("*.txt"))[0].read_text().split("\n\n")[0]])
    keys = "workers=0", "decontaminate=items.jsonl", "ngram=6", "output_dir=checked"
    assert "1 dropped: contaminated" in run("prepare_openwebtext", *keys)


def test_a_job_drops_the_page_and_notices_another_reading():
    write_lines([MULTIPLE_CHOICE["arc"], LONG])
    write_jsonl("in.jsonl", [f"{SHORT} {LETTERED}", "Clean."])
    keys = "prepare_megatron", TINY, "workers=0", "input=in.jsonl", "decontaminate=items.jsonl", "output_dir=out"
    assert "1 dropped: contaminated" in run(*keys)
    assert [ids[:-1] for ids in megatron_documents("out/corpus_text_document")] == [ids_of("Clean.", TINY_FILE)]
    assert "the reading of the evaluation items changed" in run(*keys, "decontaminate_as=strings", fails=True)
    assert manifest_of("out")["streams"][0]["causes"] == [["contaminated", "items.jsonl, line 1"]]
    write_lines([LONG])
    assert "decontaminate=items.jsonl changed" in run(*keys, fails=True)


def test_a_copy_of_prepare_chat_with_the_step_among_its_own_matches_what_is_said():
    def conversation(question):
        return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": "Yes."}]}

    write_lines([LONG])
    write_jsonl("in.jsonl", [conversation(LONG.replace(" ", "\n")), conversation("Clean?")])
    with_step = "import lmprep_common.api as lm\n\nplain_job = lm.job\n"
    script = copy_of("prepare_chat", "copy")
    text = script.read_text().replace("import lmprep_common.api as lm\n", with_step)
    adding = "def build_job(settings: Settings) -> lm.Job:\n"
    assert adding in text
    step_first = (
        "    lm.job = lambda source, steps, format: plain_job(source, [lm.decontaminate(settings), *steps], format)\n"
    )
    script.write_text(text.replace(adding, adding + step_first))
    run(script, "workers=0", "input=in.jsonl", "decontaminate=items.jsonl", "output_dir=out")
    assert manifest_of("out")["streams"][0]["counts"]["dropped"] == {"contaminated": 1}
    shipped = run("prepare_chat", "workers=0", "input=in.jsonl", "decontaminate=items.jsonl", "output_dir=shipped")
    assert "1 dropped: contaminated" in shipped
