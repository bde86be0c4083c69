"""`graphkiln plan`."""

import pytest

from graphkiln.cli import main
from graphkiln.cli import plan as plan_command

HEADER = "id,lower,upper,size\n"
PLAIN = HEADER + "a,0,3,4\nb,3,9,4\nc,0,9,8\n"
PLANNED = "id,lower,upper,size,offset\na,0,3,4,8\nb,3,9,4,8\nc,0,9,8,0\n"


@pytest.fixture
def plan(tmp_path, capsys):
    def run(content, *options):
        path = tmp_path / "buffers.csv"
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        try:
            main(["plan", str(path), *options])
        except SystemExit as stop:
            return stop.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLANNED,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(",", ";"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", " , "),
        PLAIN.replace("\n", ",,\n\n,,,\n"),
        "Buffers,,,\n\n" + PLAIN.strip(),
        "".join('"' + line.replace(",", '", "') + '"\n' for line in PLAIN.splitlines()),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(plan, content):
    assert plan(content) == (0, PLANNED, "height 12, lower bound 12\n")


def test_columns_keep_their_order_and_extra_ones_pass_through(plan):
    printed = plan('Size,note,upper,ID,lower\n5000000000.0,"x, y",2,a,-1\n0,,2,b,0\n')[1]
    assert printed == 'Size,note,upper,ID,lower,offset\n5000000000.0,"x, y",2,a,-1,0\n0,,2,b,0,0\n'


def test_a_header_alone_is_an_empty_problem(plan):
    assert plan(HEADER) == (0, "id,lower,upper,size,offset\n", "height 0, lower bound 0\n")


def test_the_exit_code_says_whether_the_buffers_fit(plan):
    assert plan(PLAIN, "--capacity", "12")[:2] == (0, PLANNED)
    code, printed, message = plan(PLAIN, "--capacity", "11")
    assert (code, printed) == (1, PLANNED)
    assert "No placement can fit the capacity of 11" in message


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (None, "No such file"),
        ("", "no header"),
        ("id,lower,size\n", "no header"),
        ("id,lower,upper,size,size\n", "line 1: there are two columns named size"),
        (PLAIN + "\nd,0,x,1\n", "line 6: upper is 'x'"),
        (HEADER + '"two\nlines",0,1,1\nd,0,1\n', "line 4: size is ''"),
        (HEADER + "d,0,1,1.000\n", "line 2: size is '1.000'"),
        (HEADER + "d,0,1,1,024\n", "line 2: there are 5 cells"),
        (PLAIN + "Total,3,21,16\n", "line 5: this looks like a row of totals"),
        (HEADER + "d,2,2,1\n", "line 2: upper (2) must be greater than lower (2)"),
        (HEADER + "d,0,1,-1\n", "line 2: size (-1) must be between"),
        (HEADER + f"d,0,1,{1 << 45}\n", "line 2: size (35184372088832) must be between"),
        (HEADER + f"d,0,{1 << 63},1\n", "at most 18 digits"),
        (HEADER.encode() + b"\xe9,0,1,1\n", "line 2: the text is not UTF-8"),
        ("id,lower,upper,size,alignment\nd,0,1,1,8\n", "line 2: a buffer cannot have its own alignment"),
        pytest.param(HEADER + '"' + "x" * 200_000, "line 2: field larger", id="unclosed quote"),
        pytest.param(HEADER + "d,0,1,1\n" * 50_001, "more than 50,000 buffers", id="many rows"),
        pytest.param(b"\n" * (plan_command.MAX_FILE_BYTES + 1), "larger than 16 MiB", id="large file"),
    ],
)
def test_bad_input_is_named(plan, content, expected):
    code, printed, message = plan(content)
    assert (code, printed) == (2, "")
    assert expected in message
