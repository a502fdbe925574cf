import pytest

from openrlhf_lapo.grading.boxes import last_box
from openrlhf_lapo.grading.pool import Grader, Verdict


@pytest.fixture(scope="module")
def grader():
    with Grader(workers=1) as grader:
        yield grader


def misjudged(grader, table, expected):
    """Each line of `table` is a gold answer followed by answers, with `@` between them."""
    rows = [[cell.strip() for cell in line.split("@")] for line in table.strip().splitlines()]
    pairs = [(gold, answer) for gold, *answers in rows for answer in answers]
    verdicts = grader.grade((gold, rf"So $\boxed{{{answer}}}$.") for gold, answer in pairs)
    return [
        pair for pair, verdict in zip(pairs, verdicts, strict=True) if verdict.correct != expected or verdict.timed_out
    ]


RIGHT = {
    "numbers": r"""
        025 @ 25 @ 25.0 @ +25 @ \textbf{25} @ \mathbf{025} @ \text{25} @ 25. @ (25) @ {25} @ \boxed{25} @ **25**
        27.0 @ 27 @ \frac{54}{2} @ 3^3
        -0.5 @ -\frac12 @ \dfrac{-1}{2} @ \tfrac{1}{-2} @ -1/2 @ −.5 @ -{1 \over 2} @ - \frac {1} 2
        1e-05 @ 0.00001 @ 10^{-5} @ 1 \times 10^{-5}
        2\frac{3}{4} @ 2.75 @ \frac{11}{4} @ 2 3/4 @ 2 \dfrac34
        -1\frac{1}{2} @ -1.5
        \frac{1}{6} @ 0.1\overline{6}
        12,\!345 @ 12345 @ 12,345 @ 12{,}345 @ 12\,345
        1234567 @ 1,234,567 @ 1,\!234,\!567
        4 @ \text{four} @ \sqrt{16} @ \log_2 16 @ \lfloor 4.5 \rfloor @ |-4| @ \gcd(8, 12) @ 2 + 2 = 4
    """,
    "unsimplified": r"""
        6 @ 2(3) @ (2)(3) @ 3! @ \binom{4}{2} @ {4 \choose 2} @ 2\binom{3}{1} @ 12\left(\frac12\right) @ 2*3 @ 12 \div 2
        6 @ \sum_{k=1}^{3} k @ \frac{4}{2}\frac{6}{2} @ -3\sqrt[3]{-8}
        2^{1009} @ 2 \cdot 2^{1008} @ 2^1009
        1+\sqrt{2} @ \sqrt{3+2\sqrt2} @ \frac{1}{\sqrt2 - 1} @ √2 + 1 @ 1 + sqrt(2)
        \frac{1}{2} @ \sin 30^\circ @ \cos\frac{\pi}{3} @ \cos\frac{\pi}{5} - \cos\frac{2\pi}{5} @ 1:2
        \frac{\log 2}{\log 2-\log 3} @ \log_{2/3} 2 @ \frac{\ln 2}{\ln(2/3)}
        3-4i @ -4i + 3 @ (2-i)^2 @ 3 - 4\mathrm{i}
        2\pi @ 2π @ \pi \cdot 2 @ 2 pi
        \pi(1+i) @ \pi + \pi i @ i(\pi - \pi i)
        2e-1 @ -1 + 2e
        e^{2} @ \exp(2) @ \mathrm{e}^2
    """,
    "variables": r"""
        n(n+1)^2 @ n^3 + 2n^2 + n @ N(N+1)^2
        \frac{d!}{2k(d-k)!} @ \binom{d}{k} \frac{(k-1)!}{2}
        \lceil n/2 \rceil + 1 @ \left\lfloor \frac{n+3}{2} \right\rfloor
        \lfloor \log_2 n \rfloor + 1 @ \lceil \log_2(n+1) \rceil
        \cot x @ \frac{\cos x}{\sin x} @ \cot(x)
        a_1 + \theta @ \theta + a_{1}
        \frac{\pi}{4} + \pi k @ x = \frac{\pi}{4} + n\pi, \, n \in \mathbb{Z}
        f(x)=3x @ f(t) = 3t @ 3x @ f(x) = 3x \text{ for all } x \in \mathbb{R} @ y = 3x
    """,
    "units": r"""
        12 @ 12 \text{ cm}^2 @ 12\,\mathrm{km}/\mathrm{h} @ 12 meters @ 12^\circ @ 12° @ 12\% @ \$12 @ \text{12 apples}
        12 @ 12 \text{ square units} @ 12 \text{ (days)} @ 12 cm @ \text{The area is } 12 @ \text{Area} = 12
        7\mbox{ cm}^2 @ 7 @ 7 \text{ square centimeters} @ 7\,\mathrm{cm^{2}} @ \text{maximum } 7
        7 @ 7^{\text{th}} \text{ day} @ 7\text{th}
        40^{\circ} @ 40 @ 40 \text{ degrees} @ \angle ABC = 40^\circ
        12.5% @ 12.5 @ 0.125 @ \frac18 @ 12\frac12\%
        317_8 @ 317 @ 317_{8} @ (317)_8 @ 317_{\text{eight}} @ 317 \text{ (base 8)}
        5:30\text{ p.m.} @ 5\text{:}30 \text{ PM} @ 5:30
    """,
    "equations": r"""
        5 @ x = 5 @ 5 = x @ a + b = 5 @ x = \frac{10}{2} = 5 @ \frac{10}{2} \approx 5.0
        k=5 @ 5 @ n = 5 @ k_{\min} = 5
        y = 2x + 3 @ 2x + 3 @ 2x - y + 3 = 0 @ y - 3 = 2x
        x - 2y + 3z - 4 = 0 @ -2x + 4y - 6z = -8
        x + y > 2 @ 2 < y + x
    """,
    "lists": r"""
        $-1$,$4$ @ 4, -1 @ \{4, -1\} @ 4 \text{ and } -1 @ x = 4 \text{ or } x = -1 @ x_1 = 4, x_2 = -1 @ 4; -1
        $-1$,$4$ @ (-1, 4) @ x \in \{-1, 4\} @ b = 4, a = -1 @ 4 or -1
        1,2,3 @ 3, 1, \text{ and } 2 @ [1, 2, 3] @ n = 2, 3, 1
        100,200 @ 200, 100
        2500,7500 @ 2,500, 7,500 @ 2500 \text{ and } 7500 \text{, respectively}
        (1,1,2),(1,2,1),(2,1,1) @ (a,b,c) = (1,1,2) \text{ and its permutations}
        -3,-1,1,3 @ \pm 1, \pm 3
        2 \pm \sqrt{3} @ 2 - \sqrt3, 2 + \sqrt3 @ x = \frac{4 \pm \sqrt{12}}{2}
        (1,2),(3,4) @ (3,4), (1,2) @ (a,b) = (3,4), (1,2) @ x=1, y=2 \text{ or } x=3, y=4 @ (x,y) \in \{(3,4),(1,2)\}
        (1,2),(1,-2),(-1,2),(-1,-2) @ (\pm 1, \pm 2)
        (1,2),(3,0) @ (2 \pm 1, 1 \mp 1)
        (2,125,126) @ (2, 125, 126) @ \begin{cases} a=2 \\ b=125 \\ c=126 \end{cases} @ 2, 125, 126 @ \{(2,125,126)\}
        f(n)=n, g(n)=1 @ g(n) = 1, f(n) = n @ (f(n), g(n)) = (n, 1)
        1,2,3,7,8,9 @ (7,8,9), (1,2,3) @ \{1,2,3\} \text{ and } \{7,8,9\}
    """,
    "intervals": r"""
        (1,4] @ \left(1, 4\right] @ 1 < x \le 4 @ 4 \geq t > 1 @ x \in (1, 4] @ \{x \mid 1 < x \leq 4\}
        k \geqslant 2 @ [2, +\infty) @ 2 \le k @ k >= 2
        (-\infty,0) \cup \{1\} @ \{1\} \cup (-\infty, 0) @ a < 0 \text{ or } a = 1
        (-\infty,2) \cup (2,\infty) @ x \neq 2 @ \mathbb{R} \setminus \{2\} @ x > 2 \text{ or } x < 2
        (0,3) \cup (3,8) @ (0, 8) \setminus \{3\}
        (0,2) @ (0,1] \cup (1,2)
    """,
    "matrices": r"""
        \begin{pmatrix} 1/2 \\ -3 \end{pmatrix} @ \begin{bmatrix} 0.5 \\ -3 \end{bmatrix} @ (\frac12, -3)
        \begin{pmatrix} 1/2 \\ -3 \end{pmatrix} @ \frac12 \begin{pmatrix} 1 \\ -6 \end{pmatrix}
        \begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} @ M = \left[\begin{array}{cc} 1 & 2 \\ 3 & 4 \\ \end{array}\right]
    """,
    "words": r"""
        \text{north} @ North @ \textbf{north} @ \text{North.}
        \text{(C)} @ C @ (C) @ \textbf{(C) } 12 @ \text{(C) Circle} @ \mathrm{C} @ \text{C. Circle} @ C) 12
        12 @ \textbf{(C)}\ 12
    """,
}

WRONG = {
    "rounded": r"""
        \frac{1}{3} @ 0.333333 @ 0.33333333333333333333 @ x \approx 0.33
        \sqrt{2} @ 1.4142135623730951
        .0000512 @ 0.000051
    """,
    "tiny and huge": r"""
        \frac{1}{2^{100}} @ \frac{1}{2^{99}} @ 0
        \frac{\pi}{10^{400}} @ \frac{3}{10^{400}}
        \frac{2016}{2017^2} @ \frac{1}{2018}
        2^{1009} @ 2^{1009} + 1 @ 2^{1009} + \sqrt{2}
    """,
    "partial": r"""
        5 @ 5 + x @ 5)3 @ 5, 6 @ 5 \text{ or } 6 @ 5 \text{ (or 6)} @ \pm 5 @ x > 5 @ 5! @ 2(3)
        5 @ 5i @ 5\mathrm{i} @ (5, 5)
        5 @ 5 \text{ million} @ 5 \text{ or more} @ \text{not } 5 @ x \ne 5 @ 5 \text{ is wrong}
        5 @ \frac{5}{0} @ 5\pi @ 5,000
        23 @ 2 3 @ 2, 3
        0 @ @ \text{} @ , @ \frac{0}{0} @ \infty - \infty
    """,
    "units": r"""
        5 \text{ cm} @ 5 \text{ meters}
        5 \text{ cm}^2 @ 5 \text{ cm}^3 @ 5\mathrm{x} @ \text{at least } 5 @ \text{negative } 5
        317_8 @ 317_9 @ 207
        5:30\text{ p.m.} @ 5:30\text{ a.m.}
        50\% @ 0.5\%
    """,
    "variables": r"""
        \lfloor n/2 \rfloor @ \frac{n}{2} @ \lceil n/2 \rceil @ \lfloor n/2 \rfloor + \lfloor n/100 \rfloor
        \lfloor \sqrt{n-1} \rfloor @ \lfloor \sqrt{n} \rfloor
        |x| @ x
        \max(a, b) @ a @ b
        R - r @ r - R @ 0
        a + 2b @ b + 2a @ 3a
        f(x)=x @ f(x) = -x @ f(x) = x \text{ for all even } x
    """,
    "equations": r"""
        x = 5 @ y = 5
        a_1 = 5 @ a_2 = 5
        f(1) = 0 @ f(2) = 0
        y = 2x + 3 @ x = 2y + 3 @ 0 = 0
        x + y = 1 @ 1 @ x - y = 1 @ x + y = 2
    """,
    "lists": r"""
        1,2,3 @ 1, 2 @ 1, 2, 3, 4 @ 1, 2, 2 @ (3, 2, 1) @ x=3, y=2, z=1 @ 123
        (1,2) @ (2,1) @ 2, 1 @ x=2, y=1 @ (1,2,3)
        9,4,1,1 @ 1,1,4,9
        a=1, b=2 @ a=2, b=1 @ b=1, a=2 @ 2, 1
        1 \pm \sqrt{2} @ 1 + \sqrt{2}
        1:2:3 @ 1:3:2
        0,1 @ 1,000
        1,2,3,7,8,9 @ (1,2,7), (3,8,9)
    """,
    "intervals": r"""
        (1,4] @ (1,4) @ [1,4] @ 1 \le x < 4 @ 1, 4
        1,4 @ 1 < x < 4 @ [1,4]
        (0,3) \cup (3,8) @ (0,8) @ (0,3)
        k \ge 2 @ 2 @ k > 2 @ k \le 2
    """,
    "matrices": r"""
        \begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} @ \begin{pmatrix} 1 & 3 \\ 2 & 4 \end{pmatrix} @ (1,2,3,4)
    """,
    "words": r"""
        \text{east} @ seat @ \text{west} @ \text{east or west}
        \text{(C)} @ (D) @ (C) (D) @ \text{(C) or (D)} @ \text{(C) Circle or (D) Line}
    """,
}


@pytest.mark.parametrize("kind", RIGHT)
def test_equal_answers_are_right(grader, kind):
    assert misjudged(grader, RIGHT[kind], expected=True) == []


@pytest.mark.parametrize("kind", WRONG)
def test_near_misses_are_wrong(grader, kind):
    assert misjudged(grader, WRONG[kind], expected=False) == []


@pytest.mark.parametrize(
    ("text", "content"),
    [
        (r"\boxed{1} then \boxed{\frac{1}{2}}.", r"\frac{1}{2}"),
        (r"\boxed{\left\{ x \right.}", r"\left\{ x \right."),
        (r"$\boxed 2$", "2"),
        (r"\fbox {7}", "7"),
        (r"\boxed{}", ""),
        (r"\boxed{1 is cut off, but \boxed{2}", "2"),
        (r"\boxed{1} then \boxed{\frac{1}{2}", None),
        (r"\boxed{1} then \boxed", None),
        ("The answer is 5.", None),
    ],
)
def test_last_box_balances_braces(text, content):
    assert last_box(text) == content


def test_nested_braces_pass(grader):
    assert grader.grade([("0.5", r"\boxed{\frac{1}{2}}")]) == [Verdict(True, r"\frac{1}{2}")]


@pytest.mark.parametrize("response", ["", "The answer is 5.", r"\boxed{5", r"\boxed{5}. Or rather \boxed{"])
def test_response_without_a_finished_last_box_is_wrong(grader, response):
    assert grader.grade([("5", response)]) == [Verdict(False, None)]


@pytest.mark.parametrize(
    ("gold", "response", "correct"),
    [
        ("5", r"Put the answer in \boxed{}. It is \boxed{5}", True),
        ("5", r"\boxed{5}. Wait, it is \boxed{6}", False),
        ("5", r"\boxed{6}. Wait, it is \boxed{5}", True),
        ("5", r"\boxed{6}, or rather \boxed{5}", True),
        ("5", "\\boxed{6}\n</think>\n\\boxed{5}", True),
        ("5", r"Then $a = \boxed{2}$, so the sum is $\boxed{5}$", True),
        ("5", r"$a = \boxed{2}$, $b = \boxed{5}$", True),
        ("5", r"$x = \boxed{2}$ and $x = \boxed{5}$", False),
        ("5", r"$\boxed{6}$ or $\boxed{5}$", False),
        ("5", r"\boxed{6}, or perhaps it is \boxed{5}", False),
        ("5", r"\(\boxed{4}\), \(\boxed{6}\), and \(\boxed{5}\)", False),
        ("0.5", r"$\boxed{\frac12}$ or $\boxed{0.5}$", True),
        ("1,2", r"$\boxed{2}$ and $\boxed{1}$", True),
        ("1,2", "\\boxed{2} and \\boxed{1}.\n\nThe final answer is \\boxed{1} and \\boxed{2}", True),
        ("1,2", r"The least is $\boxed{1}$ and the greatest is $\boxed{2}$.", True),
        ("1,2", r"\boxed{1}. Wait, it is \boxed{2}", False),
        ("1,2", r"\boxed{3}, \boxed{1}, \boxed{2}", False),
        ("1,2", r"$x = \boxed{2}$, $y = \boxed{1}$", False),
        ("(1,2)", "* $x = \\boxed{1}$\n* $y = \\boxed{2}$", True),
        ("(1,2)", r"$\boxed{1}$ or $\boxed{2}$", False),
    ],
)
def test_closing_boxes_count_together_only_as_parts_of_one_answer(grader, gold, response, correct):
    assert grader.grade([(gold, response)])[0].correct == correct


def test_numeric_typed_golds_work(grader):
    verdicts = grader.grade(
        [(27.0, r"\boxed{27}"), (70, r"\boxed{070}"), (1e-7, r"\boxed{10^{-7}}"), (7, r"\boxed{8}")]
    )
    assert [verdict.correct for verdict in verdicts] == [True, True, True, False]
