"""Addition of whole numbers, written lowest digit first (McLeish et al. 2024)."""

from itertools import zip_longest
from typing import Literal

from heldout.tasks.generated import Generated, Random, Sizes, Tokens, span, words


class Addition(Generated):
    """`8 2 + 7 6 3` has the answer `5 9 3`. Its size is the longer number's digits; the other has 1 to as many."""

    unit = "{} digits"
    cites = ("mcleish2024arithmetic",)

    kind: Literal["addition"]
    trained: Sizes = span(1, 5)
    held_out: Sizes = span(6, 10)

    def vocabulary_size(self) -> int:
        return 11

    def draw(self, size: int, random: Random) -> tuple[Tokens, Tokens]:
        other = random.randint(1, 2 * size)  # each of the 2 x size - 1 pairs of lengths is as likely
        lengths = (size, other) if other <= size else (other - size, size)
        a, b = ([*random.randint(10, size=n - 1).tolist(), random.randint(int(n > 1), 10)] for n in lengths)
        total, carry = [], 0
        for column in zip_longest(a, b, fillvalue=0):
            carry, digit = divmod(sum(column) + carry, 10)
            total.append(digit)
        return [*words("", a), "+", *words("", b)], words("", [*total, carry] if carry else total)

    def solve(self, given: Tokens) -> Tokens:
        return list(str(sum(map(int, "".join(given)[::-1].split("+"))))[::-1])
