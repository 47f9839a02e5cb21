from random import Random

from hypothesis import strategies as st

# Runs of spaces, digits and marks are where a token depends most on its neighbours.
PIECES = [
    "sea",
    " wind",
    "Note:",
    " ",
    "\n",
    "###",
    "1",
    "234",
    "'s",
    "é",
    "日本",
    "</s>",
    "=",
    "a",
]


@st.composite
def texts_that_start_alike(draw):
    pieces = draw(st.lists(st.sampled_from(PIECES), min_size=1, max_size=8))
    random = Random(draw(st.integers(0, 999)))

    def text(count):
        return "".join(random.choice(pieces) * random.choice([1, 1, 2, 9]) for _ in range(count))

    start = text(300)
    return [start[: len(start) - random.randrange(3)] + text(length % 5) for length in range(8)]
