"""What counts as a near copy of a test question, and what does not."""

# ruff: noqa: RUF001

from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_eval_icl_select.data import deduplication
from lm_eval_icl_select.data.deduplication import (
    ContainedQuestions,
    NearDuplicateIndex,
    duplicate_key,
)

SHORT = "My kettle won't boil, and it's brand-new."
LONG = (
    "The ferry to the northern island left eight minutes early this morning, so my brother and I "
    "were stranded on the quay with 3 heavy suitcases until the evening crossing."
)
HAN = "我的水壶昨天坏了，今天还是烧不开水。"
OTHERS = ["Where do gulls sleep?", "The tide turns at noon.", "请把雨伞放在门口。"]
TEMPLATES = [
    "{}",
    "Message: {}\nTopic:",
    "Read the message below with care, think about what its writer wants most, and then name the "
    'one team of ours that should deal with it today.\n"{}"\nThe team that should deal with it is',
]


def is_copy(text, original, template="{}", choices=()):
    index = NearDuplicateIndex((template.format(row), choices) for row in [original, *OTHERS])
    return index.has_duplicate_of(template.format(text), choices)


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(
    ("original", "copy"),
    [
        (SHORT, "my kettle wont boil and its brand new"),
        (SHORT, "My kettle won’t boil — and it´s brand‑new…"),
        (SHORT, "«My  kettle\twon't boil ,\nand it 's BRANDNEW !!»"),
        (SHORT, "My ket\u200btle won&#39;t boil and (it's brand-new)"),
        (SHORT, "Ｍｙ kettle\u00a0won't **boil** - and it's brand-new?"),
        (SHORT, f"Re: {SHORT}"),
        (f"Fwd: {SHORT}", f"RE: Re[2]: FW:{SHORT}"),
        (SHORT, f"[External] Urgent: {SHORT}"),
        (SHORT, f"Hi there, {SHORT} Thanks!"),
        ("Un café, s'il vous plaît", "Un cafe\u0301 s’il vous plai\u0302t."),
        ("Refund order #1,250.", "refund order 1250!"),
        ("Lost key", "Hello team, lost key. Thanks so much!"),
        ("Is x - y odd?", "Is  x  -  y\todd?"),
        ("What is 7 - 2?", "what is 7−2"),
        ("Is COVID-19 over?", "Is covid 19 over"),
        ("Plan A. Then plan B. Go on", "Plan A, then plan B: go on"),
        (HAN, "我的水壶昨天坏了 今天还是烧不开水!"),
        (HAN, f"回复：「{HAN}」"),
        (HAN, f"你好，{HAN}谢谢！"),
        (LONG, LONG.replace("stranded", "straned")),
        (LONG, LONG.replace("The", "Teh").replace("evening", "eveming")),
        (LONG, f"Dear Ms Okafor,\n{LONG}\nKind regards,\nTomas"),
        (f"Hello Ada, {LONG}", f"Good morning! {LONG} 🙂"),
        (LONG, f"Fwd: Hi, {LONG.replace('island', 'islnad')}"),
    ],
)
def test_near_copies_are_found_either_way_round(original, copy, template):
    assert is_copy(copy, original, template)
    assert is_copy(original, copy, template)


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("not False or True is", "False or not True is"),
        ("not ( False or True ) is", "not False or True is"),
        ("9 - 4", "4 - 9"),
        ("9 - 4", "9 + 4"),
        ("9 - 4", "9 4"),
        ("x - y", "x y"),
        ("Is -3 even?", "Is 3 even?"),
        ("Round 2.5", "Round 25"),
        ("Round .5", "Round 5"),
        ("Add 1, 23", "Add 12, 3"),
        ("What is 10²?", "What is 102?"),
        ("What is 4!?", "What is 4?"),
        ("(1 + 2) * 3", "1 + 2 * 3"),
        ("if a != b", "if a = b"),
        ("Close: ( [ {", "Close: [ ( {"),
        ("I write C", "I write C++"),
        ("I write C", "I write C#"),
        ("Lunch was :)", "Lunch was :("),
        ("Lunch was 😀", "Lunch was 😡"),
        ("Ann: ready", "Bob: ready"),
        ("The fox bit the hen", "The hen bit the fox"),
        ("Paint the house green", "Paint the horse green"),
        ("How do I say hello in Welsh?", "How do I say thanks in Welsh?"),
        ("वह काम है", "वह कम है"),
        (HAN, HAN.replace("烧不开", "烧得开")),
        (HAN, HAN.replace("水壶", "电脑")),
        (LONG, LONG.replace("3", "4")),
        (LONG, LONG.replace("eight", "eighty")),
        (LONG, LONG.replace("were", "were not")),
        (LONG, LONG.replace("northern", "southern")),
        (LONG, LONG.replace("brother", "mother")),
        (f"{LONG} Who was late?", f"{LONG} Who was early?"),
        (f"{LONG} Did it sail?", f"{LONG} Did it sail twice?"),
        (f"Maria met Marie. {LONG} Who is Maria?", f"Maria met Marie. {LONG} Who is Marie?"),
    ],
)
def test_rows_that_really_differ_stay_different(first, second, template):
    assert not is_copy(first, second, template)
    assert not is_copy(second, first, template)
    assert duplicate_key(first) != duplicate_key(second)


def test_the_same_question_with_other_choices_is_another_row():
    index = NearDuplicateIndex([(LONG, ("dawn", "dusk"))])
    assert index.has_duplicate_of(LONG, ("Dusk.", "Dawn."))
    assert not index.has_duplicate_of(LONG, ("dawn", "noon"))


LAYOUTS = {
    "lines": lambda options: "".join(map("\n{}. {}".format, "ABCDE", options)) + "\nAnswer:",
    "inline": lambda options: "".join(map(" ({}) {}".format, "abcde", options)) + " So it is",
    "numbers": lambda options: "".join(map("\n{}) {}".format, "12345", options)),
    "Chinese": lambda options: "".join(map("{}、{}\n".format, "ABCDE", options)) + "答案：",
    "bullets": lambda options: "".join(map("\n- {}".format, options)) + "\nAnswer:",
    "commas": lambda options: f"\nOptions: {', '.join(options)}\nAnswer:",
}


@pytest.mark.parametrize("layout", LAYOUTS)
@given(
    st.permutations(["red oak", "ash", "12 pines", "elm", "a yew"]), st.integers(2, 4), st.randoms()
)
def test_options_in_any_order_are_one_question(layout, trees, count, random):
    def question(options):
        return f"Which grows here？{LAYOUTS[layout](options)}", tuple(options)

    shown, shuffled = question(trees[:count]), question(random.sample(trees[:count], count))
    index = NearDuplicateIndex([shown])
    assert index.has_duplicate_of(*shuffled)
    assert duplicate_key(*shown) == duplicate_key(*shuffled)
    assert not index.has_duplicate_of(question(trees[1 : count + 1])[0], shown[1])


@given(
    st.lists(st.sampled_from(["gale", "reef", "42", "mast", "海", "not"]), min_size=2), st.randoms()
)
def test_punctuation_and_case_never_matter_and_another_word_always_does(words, random):
    marks = [" ", ", ", ". ", "; ", "  ", ' "', "… "]
    noisy = "".join(random.choice([word, word.upper()]) + random.choice(marks) for word in words)
    assert is_copy(noisy, " ".join(words), TEMPLATES[1])
    changed = [*words]
    changed[random.randrange(len(words))] = random.choice(["anchor", "43", "山"])
    assert not is_copy(" ".join(changed), " ".join(words), TEMPLATES[1])


def test_a_text_is_compared_with_few_questions_however_much_they_share(monkeypatch):
    random, compared = Random(0), []
    monkeypatch.setattr(deduplication, "differ_by_small_edits", lambda *_: compared.append(1))

    def row():
        return f"{LONG} What is {' + '.join(str(random.randrange(300)) for _ in range(5))}?", ()

    index = NearDuplicateIndex(row() for _ in range(1000))
    assert not any(index.has_duplicate_of(*row()) for _ in range(1000))
    assert 0 < len(compared) < 1000


def test_a_question_is_found_in_an_example_only_with_its_words_in_order():
    questions = ContainedQuestions(["Q: is 9 over 4?\nA:", "Q: the oak is tall.\nA:"], [])

    def found(example):
        return list(questions.found_in(example))

    assert found("Problem: Is 9 over 4\nIt is, by 5.") == [0]
    assert found("Problem: The oak, is tall!") == [1]
    assert found("Problem: Is 4 over 9?") == found("Problem: The oak is not tall.") == []
