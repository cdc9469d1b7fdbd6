import pytest

import requant
from requant.data.files.reading import Reading
from requant.data.files.texts import passages

CLEAN = [(("good, fun",), "1"), (("café noir",), "0"), (("so so",), "1")]


@pytest.fixture
def read(tmp_path):
    def read(name, content, **flags):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [(passage.texts, passage.label) for passage in passages(tmp_path / name, Reading(**flags))]

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"good, fun",1\ncafé noir,0\nso so,1\n'),
        ("a.CSV", '\ufefftext,label\r\n"good, fun",1\r\n\r\ncafé noir,0\r\n,\r\nso so,1'),
        ("a.csv", "Label ; TEXT\n1;good, fun\n0; café noir \n1;so so\n"),
        ("a.csv", "sep=;\ntext;label\ngood, fun;1\ncafé noir;0\nso so;1\n"),
        ("a.csv", 'Reviews,\n\ntext,label\n"good, fun",1\ncafé noir,0\ntext,label\nso so,1\n'),
        ("a.csv", 'Details,Values\ntext,label\n"good, fun",1\ncafé noir,0\nso so,1\n'),
        ("a.csv", ',text,label,\n0,"good, fun",1,\n1,café noir,0,\n2,so so,1,\n'),
        ("a.csv", 'id,tweet,label\n7,"good, fun",1\n8,café noir,0\n9,so so,1\n'),
        ("a.tsv", "good, fun\t1\ncafé noir\t0\nso so\t1\n"),
        ("a.tsv", "good, fun\t1\t\ncafé noir\t0\t\nso so\t1\t\n"),
        ("a.tsv", "text\tlabel\r\ngood, fun\t1\r\ncafé noir\t0\r\nso so\t1\r\n".encode("utf-16")),
        ("a.tsv", "1\tgood, fun\r0\tcafé noir\r1\tso so\r"),
        (
            "a.jsonl",
            '\ufeff{"text": "good, fun", "label": 1}\r\n\r\n{"label": 0, "text": "caf\\u00e9 noir"}\n'
            '{"text": "so so", "label": "1", "more": []}',
        ),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, name, content):
    assert read(name, content) == CLEAN


def test_lines_of_text_lose_their_padding_and_empty_lines(read):
    assert read("a.txt", "\ufeffone \r\n\r\n  two; 2\u2028too\r\n") == [(("one",), None), (("two; 2\u2028too",), None)]


def test_a_quote_in_a_tab_separated_corpus_is_a_character(read):
    assert read("a.tsv", '"no\t0\n"yes" he said\t1\n') == [(('"no',), "0"), (('"yes" he said',), "1")]


@pytest.mark.parametrize("form", ["{text}\t{label}\n", "{label}\t{text}\n"])
def test_two_stray_quotes_do_not_join_the_rows_between_them(read, form):
    rows = [("first", "0"), ('"an opening', "1"), ("between", "0"), ('a close"', "1")]
    content = "".join(form.format(text=text, label=label) for text, label in [("text", "label"), *rows])
    assert read("a.tsv", content) == [((text,), label) for text, label in rows]


@pytest.mark.parametrize("name", ["a.tsv", "a.csv"])
def test_a_spreadsheets_cell_may_hold_line_ends_and_be_long(read, name):
    content = f'label,text\n1,"one\ntwo ""2"""\n0,{"a" * 200_000}\n'.replace(",", "\t" if name == "a.tsv" else ",")
    assert read(name, content) == [(('one\ntwo "2"',), "1"), (("a" * 200_000,), "0")]


def test_a_spreadsheets_total_is_no_sample(read):
    content = 'text,label\n"good, fun",1\ncafé noir,0\nso so,1\nTotal,{}\n'
    with pytest.warns(UserWarning, match="line 5"):
        assert read("a.csv", content.format(2)) == CLEAN
    assert read("a.csv", content.format(0)) == [*CLEAN, (("Total",), "0")]


def test_flags_choose_columns_and_encoding(read):
    content = "q,a,ok\nwhy é,because,yes\n".encode("cp1252")
    assert read("a.csv", content, columns=("a", "1"), labels="ok", encoding="cp1252") == [(("because", "why é"), "yes")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "café noir".encode("cp1252"), "--encoding"),
        ("a.csv", "tweet\nhello\n", "--header or --no-header"),
        ("a.tsv", "a first sample\tn/a\nsecond\t1\n", "--header or --no-header"),
        ("a.csv", "a,b;1\nc,d;2\n", "--delimiter"),
        ("a.csv", "text,label\nfine,1\nok,0\nhello, world,1\n", "line 4 has 3 cell"),
        ("a.csv", 'text,label\n"open,1\nnext,0\n', "quotes"),
        ("a.tsv", 'text\n"open\nnext\nclose"\n', "lines 2 to 4"),
        ("a.csv", 'label,text\n1,"open\n0,next\n1,close"\n', "lines 2 to 4"),
        ("a.csv", "title,body,label\na,b,1\n", "--columns"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2 is not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"label": 1}', "line 2: 'text' is missing"),
    ],
)
def test_an_ambiguous_or_broken_file_is_refused_with_its_cause(read, name, content, message):
    with pytest.raises(requant.Error, match=message):
        read(name, content)
