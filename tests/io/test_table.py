import numpy as np
import pytest

from uqbench import UqbenchError
from uqbench.data import read_arrays, read_table, write_table


@pytest.mark.parametrize(
    "text",
    [
        "case_id,size\nx,0.5\ny,2\n",
        "\ufeffCase ID;Size\r\nx;0,5\r\ny;2\r\n",
        "My table\n\ncase_id\tsize\n\nx\t0.5\n\t\ny\t2",
        '"case_id" "size"\n"1" "x" 0.5\n"2" "y" 2\n',
        "case_id\tsize\n1\tx\t0.5\n2\ty\t2\n",
        ",case_id,size\n0,x,0.5\n1,y,2\n",
        'sep=,\n"case_id", "size",,\n "x", 5e-1,,\ncase_id,size,,\ny ,2.0,,\n',
    ],
)
def test_reads_csv_dialects(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    rows = read_table(tmp_path / "t.csv", ["case_id", "size"])
    assert [(row.text("case_id"), row.number("size")) for row in rows] == [("x", 0.5), ("y", 2)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"id,width\nx,1\n", "no column named 'size'"),
        (b"id,size,Size\nx,1,2\n", "two columns named 'size'"),
        (b"id,size\nx,0,5\n", "line 2: it has 3 cells"),
        (b"id;size\n\nx;1,234\n", "line 3: the comma in size '1,234'"),
        (b"id,size\nx,nan\n", "line 2: size is 'nan'"),
        (b"id,size\nx\n", "line 2: size is empty"),
        (b"\x89PNG\x81\x8d\x90", "not text"),
    ],
)
def test_invalid_table_error_names_file_and_cause(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(UqbenchError, match=rf"t\.csv.*{message}"):
        [row.number("size") for row in read_table(tmp_path / "t.csv", ["id", "size"])]


def test_escaped_formulas_round_trip(tmp_path):
    texts = ["=1+1", "'=x", "-a", "@b", "'plain"]
    write_table(tmp_path / "t.csv", ["text", "n"], [[text, -1.5] for text in texts])
    assert (tmp_path / "t.csv").read_text().splitlines()[1] == "'=1+1,-1.5"
    assert [row.text("text") for row in read_table(tmp_path / "t.csv", ["text"])] == texts


def test_rejects_pickled_npz_arrays(tmp_path):
    np.savez(tmp_path / "a.npz", images=np.array([{}]))
    with pytest.raises(UqbenchError, match=r"a\.npz is not a readable"):
        read_arrays(tmp_path / "a.npz", ["images"])
