"""Text files in any dialect give the same rows as the clean file, or an error that names the cause."""

import gzip
import re
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic_data import write_file
from table_reading import build_selector, read_input, read_text

import kinrec
from kinrec import KinrecError
from kinrec.data.output import write_table
from kinrec.data.readers.columns import LINK_SCHEMA, TITLE_SCHEMA

CLEAN = [("007", "café", 2.0), ("7", "NA", 1.5), ("é", "1e5", 1.0)]
SPELLINGS = {
    "user": ["user", "USER_ID", "userID", "Customer ID", "user_id:token"],
    "item": ["item", "Item Id", "product_id", "SKU", "item_id:token"],
    "source": ["source", "Follower", "user_id", "source_id:token"],
    "target": ["target", "followee ID", "friend_id", "target_id:token"],
}

ids = st.text("ab07é€ ,;|:\"'.-", min_size=1, max_size=6).map(str.strip)
# A trailing .0 is a float suffix, and a leading '- may be an escaped formula.
ids = ids.filter(lambda text: text and not text.endswith(".0") and not re.match("'+ *-", text))
pairs = st.lists(st.tuples(ids, ids).filter(lambda pair: pair[0] != pair[1]), min_size=1, max_size=6, unique=True)


@st.composite
def generate_files(draw, roles, rows):
    """Return the name and bytes of a file with a header and `rows`, in a random dialect and encoding."""
    separator, padding = draw(st.sampled_from([",", ";", "\t", "|", " ", "::"])), draw(st.sampled_from(["", " "]))
    quotes_all = draw(st.booleans())
    grid = [[draw(st.sampled_from(SPELLINGS[role])) for role in roles], *map(list, rows)]
    if draw(st.booleans()):
        grid = [[*row, "a remark" if index else "Note"] for index, row in enumerate(grid)]
    order = draw(st.permutations(range(len(grid[0]))))

    def format_cell(text):
        needs_quotes = any(sign in text for sign in (separator[0], '"'))
        return '"' + text.replace('"', '""') + '"' if quotes_all or needs_quotes else text

    lines = [f"{padding}{separator}{padding}".join(format_cell(row[index]) for index in order) for row in grid]
    lines.insert(draw(st.integers(0, len(lines))), "")
    lines[:0] = draw(st.sampled_from([[], ["Export of 2024"], ["All orders, by day", ""]]))
    ending = draw(st.sampled_from(["\n", "\r\n"]))
    text = ending.join(lines) + draw(st.sampled_from(["", ending]))
    content = text.encode(draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))
    return ("rows.txt.gz", gzip.compress(content)) if draw(st.booleans()) else ("rows.txt", content)


def write_example(directory_factory, file):
    path = directory_factory.mktemp("table") / file[0]
    path.write_bytes(file[1])
    return path


@settings(max_examples=100)
@given(st.data(), pairs)
def test_interactions_round_trip_through_any_dialect(tmp_path_factory, data, rows):
    path = write_example(tmp_path_factory, data.draw(generate_files(["user", "item"], rows)))
    assert read_input(path).rows["user", "item"].rows() == rows


@given(st.data(), pairs)
def test_links_round_trip_through_any_dialect(tmp_path_factory, data, rows):
    path = write_example(tmp_path_factory, data.draw(generate_files(["source", "target"], rows)))
    assert read_input(path, LINK_SCHEMA).rows["source", "target"].rows() == rows


@settings(max_examples=100)
@given(st.data(), st.lists(ids, min_size=1, max_size=6, unique=True))
def test_id_lists_round_trip_through_any_dialect(tmp_path_factory, data, users):
    path = write_example(tmp_path_factory, data.draw(generate_files(["user"], [[user] for user in users])))
    assert build_selector(users).read_user_ids(path).to_list() == users


@given(st.one_of(st.binary(max_size=60), st.text('user,item;\t|: "\n\r#01\x00', max_size=40).map(str.encode)))
def test_arbitrary_bytes_give_a_dataset_or_a_kinrec_error(tmp_path_factory, content):
    path = write_example(tmp_path_factory, ("rows.csv", content))
    try:
        outcome = kinrec.load(path).summary()
    except KinrecError as error:
        outcome = str(error)
    assert "interactions" in outcome or str(path) in outcome


@pytest.mark.parametrize(
    "text",
    [
        "Customer ID;SKU;Qty\n007;café;2\n7;NA;1,5\né;1e5;1\n",
        "sep=;\nuser;item;weight\n007;café;2;\n7;NA;1,5;\né;1e5;1;\n;;;\n",
        "user item weight\n007 café 2\n7 NA 1,5\né 1e5 1\n",
        "  user   item  weight\n   007   café       2\n     7     NA     1.5\n     é    1e5       1\n",
        "# Orders of a user for an item\n# item user weight\ncafé 007 2\nNA 7 1.5\n1e5 é 1\n",
        "Keys,Keys,Values\nuser,item,weight\n007,café,2\n7,NA,1.5\né,1e5,1\n",
        "Orders by user and item\nuser,item,weight\r007,café,2\r7,NA,1.5\ré,1e5,1\r",
        "user,item,weight\n007,café,2\n\ufeffuser,item,weight\n7,NA,1.5\né,1e5,1\n",
        'Orders\n\nuser,note,item,weight\n"007","a, b\nc",café,2\n7,,NA,1.5\n é ,,1e5,1\n',
        'user,note,item,weight\n007,12" vinyl,café,2\n7,,NA,1.5\né,7" single,1e5,1\n',
        'user\tnote\titem\tweight\n007\t"Weird Al" live\tcafé\t2\n7\t\tNA\t1.5\né\t\t1e5\t1\n',
        "id,user,product,product_id,weight\n1,007,A,café,2\n2,7,B,NA,1.5\n3,é,C,1e5,1\n",
        "user_id:token\titem_id:token\tlabel:float\n007\tcafé\t2\n7\tNA\t1.5\né\t1e5\t1\n",
    ],
)
def test_dialect_with_header_gives_the_clean_rows(tmp_path, text):
    assert read_input(write_file(tmp_path, text)).rows["user", "item", "weight"].rows() == CLEAN


@pytest.mark.parametrize("separator", [",", ";", "\t", "|", " ", "   ", "::", ", "])
@pytest.mark.parametrize("top", ["", "Ratings\n\n", "# Made by a script\n# on a Monday\n"])
def test_dialect_without_header_gives_the_clean_rows(tmp_path, separator, top):
    rows = [("user1", "item1", "5", "1000"), ("user2", "item1", "3.5", "2000"), ("user2", "item2", "1", "3000")]
    table = read_input(write_file(tmp_path, top + "\n".join(map(separator.join, rows))))
    assert table.rows["user", "item", "rating", "timestamp"].rows() == [
        (*row[:2], *map(float, row[2:])) for row in rows
    ]


@pytest.mark.parametrize(
    ("text", "pairs"),
    [
        ("u1,std::map\nu2,std::set\n", [("u1", "std::map"), ("u2", "std::set")]),
        ("a|1,x\na|2,y\n", [("a|1", "x"), ("a|2", "y")]),
        ("a b,c d\ne f,g h\n", [("a b", "c d"), ("e f", "g h")]),
        ('a "c, d"\nb e\nc f\n', [("a", "c, d"), ("b", "e"), ("c", "f")]),
        ("1,2,this book suits a user\n3,4,no\n", [("1", "2"), ("3", "4")]),
    ],
)
def test_other_separators_inside_cells_are_kept(tmp_path, text, pairs):
    assert read_input(write_file(tmp_path, text)).rows["user", "item"].rows() == pairs


@pytest.mark.parametrize(
    ("text", "links"),
    [("user1,user2\na,b\n", [("a", "b")]), ("user1,user2\nuser2,user3\n", [("user1", "user2"), ("user2", "user3")])],
)
def test_user1_and_user2_are_a_header_only_above_other_ids(tmp_path, text, links):
    assert read_input(write_file(tmp_path, text), LINK_SCHEMA).rows["source", "target"].rows() == links


@pytest.mark.parametrize("header", ["", "wann,was,wer\n"])
def test_columns_can_be_selected_by_number(tmp_path, header):
    path = write_file(tmp_path, header + "5,x,a\n6,y,a\n7,x,b\n")
    rows = read_input(path, columns={"user": "3", "item": "2", "timestamp": "1"}).rows
    assert rows.select("user", "item", "timestamp").rows() == [("a", "x", 5), ("a", "y", 6), ("b", "x", 7)]


@pytest.mark.parametrize("user", ["39316789™", "672d704€", "17373c23Ж"])
def test_valid_utf_8_is_decoded_as_utf_8(tmp_path, user):
    assert read_input(write_file(tmp_path, f"user,item\n{user},SKU-819\n")).rows["user"].to_list() == [user]


def test_skipped_rows_are_counted(tmp_path):
    table = read_input(write_file(tmp_path, "Orders\nuser,item\na,x\nuser,item\nb,y\n"))
    assert table.notes == {"titles and repeated headers skipped": 2}


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ("Ocean Atlas 2\nHello, World\n", ["Hello, World", "Ocean Atlas 2"]),
        ("auth0|1\nauth0|2\n", ["auth0|1", "auth0|2"]),
        ("item\nauth0|1\nHello, World\n", ["Hello, World", "auth0|1"]),
        ("In stock\n\nProduct\n1\n", ["1"]),
        ("id\n1\n2\n", ["1", "2"]),
        ("1;9,5\n2;3\n", ["1", "2"]),
        ("1 40\n2 7\n", ["1", "2"]),
        ("1\ngame\n2\n", ["1", "2", "game"]),
        ("Ocean\n1\n2\n3\n", ["1", "2", "3", "Ocean"]),
        ("item\n", []),
    ],
)
def test_id_list_format_is_resolved_by_known_ids(tmp_path, text, items):
    model_items = ["1", "2", "Ocean", "Ocean Atlas 2", "Hello, World", "auth0|1", "auth0|2", "game"]
    rows, _ = build_selector(items=model_items).read_items(write_file(tmp_path, text), "only")
    assert sorted(rows["item"]) == items


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "user,item,qty\na,,1\n", "the column 'item' is empty"),
        ("a.csv", "kunde,artikel\n1,2\n1,3\n2,3\n4,5\n", "found no user column.*--column user=NAME"),
        ("a.csv", "user,movie,book\n1,2,3\n", "'movie' and 'book' could each be the item.*--column item=NAME"),
        ("a.csv", "user,item\na,x\nb,Hello, World\n", "a.csv, row 3, column 3: more cells than the header"),
        ("a.csv", "user,item\n" + "a,x\n" * 300 + "b,y,z\n", "row 302, column 3: more cells"),
        ("a.csv", 'user,item\na,x\n\nb,"y\nc,z\n', "row 4: a quote is not closed"),
        ("a.csv", 'user,item,title\na,x,"Heroes\n' + "b,y,Low\n" * 9 + 'c,z,Single 12"\n', "row 2: a quote is not"),
        ("a.csv", 'user,title,item\nb,Low,y\na,"Heroes,x\nc,12",z\n', "row 3: a quote is not closed"),
        ("a.csv", "user,item\n1.23457E+15,x\n", "row 2, column 'user'.*was rounded"),
        ("a.csv", "user;item\na;1,23457E+12\n", "row 2, column 'item'.*was rounded"),
        ("a.csv", "user;item;qty\na;x;1.500\n", "'1.500'.*--decimal"),
        ("a.txt", "a x\nb Ocean Atlas\n", "row 2: 3 cells between spaces"),
        ("a.txt", "a\nb\n", "the column '2' is empty|found one column"),
        ("a.csv", "Title\n\nuser,item,qty\na,x,1\n\nb,y,many\n", "a.csv, row 6, column 'qty': 'many'"),
        ("a.csv", "a,x,5,soon\n", "row 1, column 4: 'soon'"),
        ("a.csv", " \n", "is empty"),
        ("a.csv.gz", "user,item\na,x\n", "Cannot read .*a.csv.gz: Not a gzipped file"),
        ("a.jsonl", '{"user": {"id": 1}, "item": 2}', "ids must be integers or text"),
        ("a.jsonl", '{"user": 1, "item": 2}\n{"user": 1, "item": NaN}\n', "line 2: .* not one valid JSON object"),
    ],
)
def test_malformed_file_error_names_the_cause(tmp_path, name, text, message):
    with pytest.raises(KinrecError, match=message):
        kinrec.load(write_file(tmp_path, text, name))


@pytest.fixture
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("_use_temporary_directory")
class TestEncodingsAndEscapes:
    def test_invalid_byte_in_utf_8_never_garbles_ids(self):
        content = "user,item,note\nJosé,x,".encode() + b"\x92\n"
        with pytest.raises(KinrecError, match="--encoding"):
            read_text(content)
        assert read_text(content, encoding="utf-8").rows["user"].to_list() == ["José"]
        with pytest.raises(KinrecError, match=r"row 2, column 'user'.*not valid utf-8"):
            read_text("user,item\nJosé,x".encode("cp1252"), encoding="utf-8")

    @pytest.mark.parametrize("separator", ["~", "§", "<>"])
    def test_encoding_and_separator_can_be_set(self, separator):
        content = f"user{separator}item\nИван{separator}a,b\n".encode("cp1251")
        assert read_text(content, encoding="cp1251", separator=separator).rows["user", "item"].rows() == [
            ("Иван", "a,b")
        ]
        assert read_text("a,b\n", LINK_SCHEMA, separator=separator).rows["source", "target"].rows() == [("a", "b")]

    def test_backslash_escapes_are_read(self):
        table = read_text('"ISBN";"Book-Title"\n"1";"The \\"Blue\\" Door"\n', TITLE_SCHEMA)
        assert table.rows["title"].to_list() == ['The "Blue" Door']

    def test_null_markers_are_missing_ids(self):
        users = ["7", "NULL", "\\N", "nan", "None", "NA"]
        assert read_text("user,item\n" + ",x\n".join([*users, ""])).rows["user"].to_list() == ["7"] + [None] * 5

    def test_ids_that_render_alike_are_one_id(self):
        spellings = ["José Ruiz", "José\xa0Ruiz", "Jose\u0301 Ruiz", "\u200bJosé Ruiz"]
        assert set(read_text("user,item\n" + ",x\n".join([*spellings, ""])).rows["user"]) == {"José Ruiz"}
        # A model file of format 1 may store any of the spellings.
        assert build_selector(["Ana", spellings[1]]).read_user_indices(spellings[1], "users").tolist() == [1]

    def test_escaped_formulas_are_read_back_unchanged(self):
        users = ["+1-555-0100", "+ab/cd==", "=1+1", "'=1+1", "'quoted'", "-5", "@SUM(A1)"]
        write_table([pl.DataFrame({"user": users, "item": "x"})], Path("lists.csv"))
        assert not any(line.startswith(("=", "+", "@")) for line in Path("lists.csv").read_text().splitlines())
        assert read_input("lists.csv").rows["user"].to_list() == users
        assert build_selector(users).read_user_ids(Path("lists.csv")).to_list() == users
