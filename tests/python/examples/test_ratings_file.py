"""The demo's reader, on files as people save them."""

import gzip

import pytest

from matrix_factorisation.errors import DemoError
from matrix_factorisation.ratings_file import read_ratings
from support import shared_file

RECORDS = [(str(7 + n // 3), str(100 + 13 * n % 5), 1 + n % 9 / 2) for n in range(12)]
HEADER = "user,item,rating\n"


def lines(template="{0},{1},{2}\n"):
    """The records through `template`. {3} is the rating with a decimal comma, {4} the row."""
    return "".join(
        template.format(*record, str(record[2]).replace(".", ","), row)
        for row, record in enumerate(RECORDS)
    )


@pytest.fixture
def read(tmp_path):
    def read(content, name="ratings", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_ratings(path, **options)[0]

    return read


def records(ratings):
    return [
        (ratings.user_ids[user], ratings.item_ids[item], value)
        for user, item, value in zip(ratings.users, ratings.items, ratings.values, strict=True)
    ]


SAME_RATINGS = {
    "header": HEADER + lines(),
    "no header": lines(),
    "tabs and a timestamp": lines("{0}\t{1}\t{2}\t881250949\n"),
    "double colons": lines("{0}::{1}::{2}::978300760\n"),
    "bars": lines("{0}|{1}|{2}\n"),
    "aligned with spaces": lines("  {0:>4} {1:>6}  {2} \n"),
    "spaces, indented by a tab": lines('\t"{0}" "{1}" "{2}"\n'),
    "spaces, and a tab at the end": lines('"{0}" "{1}" "{2}"\t\n'),
    "semicolons and decimal commas": "User-ID;ISBN;Book-Rating\n" + lines("{0};{1};{3}\n"),
    "as many commas as semicolons": lines("{0};{1};{3};0,25\n"),
    "quoted decimal commas": HEADER + lines('{0},{1},"{3}"\n'),
    "another order": "Rating,when,movieId,userId\n" + lines("{2},2020-01-01 10:00,{1},{0}\n"),
    "typed names": "item_id:token\tuser_id:token\trating:float\n" + lines("{1}\t{0}\t{2}\n"),
    "an id beats a name": "user,userId,item,rating\n" + lines("x,{0},{1},{2}\n"),
    "unknown names": "Kunde,Artikel,Note\n" + lines(),
    "one unknown name": "isbn,user,points\n" + lines("{1},{0},{2}\n"),
    "pandas index": ",user,item,rating\n" + lines("{4},{0},{1},{2}\n"),
    "ids as floats": HEADER + lines("{0}.0,{1}.0,{2}\n"),
    "quotes and spaces": '"user", "item", "rating"\n' + lines('"{0}" , "{1}" , "{2}" \n'),
    "reviews": "user,review,item,rating\n" + lines('{0},"a; b; ""c"",\nd; e; f",{1},{2}\n'),
    "trailing separators": HEADER + lines("{0},{1},{2},,\n"),
    "blank lines": "\n\n" + HEADER + lines("{0},{1},{2}\n\n,,\n \n"),
    "title and comment": "Ratings export,,\n# by me, today, at home\n" + HEADER + lines(),
    "comment and no header": "# exported today\n" + lines(),
    "Excel's sep line": "sep=;\nuser;item;rating\n" + lines("{0};{1};{3}\n"),
    "CRLF and a BOM": ("\ufeff" + lines()).replace("\n", "\r\n"),
    "CR": lines().replace("\n", "\r"),
    "no last newline": lines().rstrip(),
}


@pytest.mark.parametrize("content", SAME_RATINGS.values(), ids=SAME_RATINGS)
def test_each_way_to_save_gives_the_same_ratings(read, content):
    assert records(read(content)) == RECORDS


def test_a_gzipped_file_is_known_by_its_name(read):
    packed = gzip.compress((HEADER + lines()).encode())
    assert records(read(packed, "ratings.csv.gz")) == RECORDS
    with pytest.raises(DemoError, match=r"archive whose name does not end in \.gz"):
        read(packed)
    with pytest.raises(DemoError, match="Compressed file ended"):
        read(packed[:-9], "ratings.csv.gz")


def test_cut_utf_16_is_refused(read):
    with pytest.raises(DemoError, match="not utf-16 text"):
        read(lines().encode("utf-16")[:-1], encoding="utf-16")


def test_joined_files_may_repeat_the_header(read):
    assert records(read(2 * ("\ufeff" + HEADER + lines()))) == 2 * RECORDS


def test_text_ids_stay_distinct_and_the_first_line_is_kept(read):
    ids = ["zoë", "007", "7", "18446744073709551615", "18446744073709551614", "a b", "#1"]
    ratings = read("".join(f"{user},{item},3\n" for user in ids for item in ("Heat", "Up")))
    assert (ratings.user_ids, ratings.item_ids, len(ratings)) == (ids, ["Heat", "Up"], 14)


def test_titles_name_the_items(read):
    titled = read("title,movieId,userId,rating\n" + lines('"Film, no. {1}",{1},{0},{2}\n'))
    assert titled.name_of(0) == "Film, no. 100"
    assert read(lines()).name_of(0) == "item 100"


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("a,b,c,d\n" + lines("{2},x,{1},{0}\n"), {"columns": ["D", "c", "a"]}),
        ("a,b,c,d\n" + lines("{2},x,{1},{0}\n"), {"columns": ["4", "3", "1"]}),
        (lines("{4},{0},{1},{2}\n"), {"columns": ["2", "3", "4"]}),
        (lines("{0};{1};{3}00\n"), {"decimal": "comma"}),
        (lines("{0};{1};{2}00\n"), {"decimal": "point"}),
        (lines("{0},{1},{2},café\n").encode("cp1252"), {"encoding": "cp1252"}),
        (lines("{0}\t{1}\t{2}\r\n").encode("utf-16"), {"encoding": "utf-16"}),
        (("\ufeff" + HEADER + lines()).encode("utf-16-be"), {"encoding": "utf-16"}),
        (lines().encode("utf-16-le"), {"encoding": "utf-16-le"}),
    ],
)
def test_an_option_settles_what_the_file_leaves_open(read, content, options):
    with pytest.raises(DemoError, match=f"--{next(iter(options))}"):
        read(content)
    assert records(read(content, **options)) == RECORDS


def test_other_lines_can_show_the_decimal_mark(read):
    assert read(lines("{0};{1};{3}\n") + "1;2;1,250\n").values[-1] == 1.25
    assert read(lines("{0};{1};{3}\n") + "1;2;1.250\n", decimal="comma").values[-1] == 1250


REFUSED = {
    "word": (HEADER + "\n1,2,good\n" + lines(), "line 3: the rating 'good' is not a number"),
    "NaN": (lines() + "1,2,nan\n", "line 13: the rating 'nan'"),
    "overflow": (lines() + "1,2,1e999\n", "line 13: '1e999' is too large"),
    "bad first line": ("1,2,n/a\n" + lines(), "line 1: the rating 'n/a'"),
    "bad first line of text": ("u7,m100,n/a\n" + lines("u{0},m{1},{2}\n"), "line 1: .*'n/a'"),
    "no rating": (lines() + "1,2,\n", "line 13: the rating is empty"),
    "no user": (lines() + ",2,3\n", "line 13: the user is missing"),
    "null item": (lines() + "1,NULL,3\n", "line 13: the item is missing.*NULL"),
    "short line": (lines() + "1,2\n", "line 13: '1 . 2' has 2 cells"),
    "short first line": ("1\n" + lines(), "line 1: '1' has 1 cell"),
    "bare decimal commas": (HEADER + lines("{0},{1},{3}\n"), "line 2: .*has 4 cells.*quotes"),
    "bare decimal commas, no header": (lines("{0},{1},{3}\n"), "line 1: .*decimal comma"),
    "thousands": (lines("{0};{1};{3}\n") + "1;2;1.250\n", "line 13: .*1.250 or 1250"),
    "timestamp": (lines("{0},{1},881250949\n"), "line 1: '881250949' is too large.*--columns"),
    "rounded id": (lines() + "1,9.78031E+12,3\n", "line 13: .*spreadsheet"),
    "open quote": (lines() + '1,"2,3\n' + lines(), "line 13: the quotes do not pair up"),
    "stray quotes": (lines() + '1,"2,3\n4,5",1\n', "line 13: .*several lines"),
    "two columns": (lines("{0},{1}\n"), "line 1: .*fewer than three columns"),
    "no rating column": ("user,item,year\n" + lines(), "line 1: .*names no rating column"),
    "two rating columns": ("user,item,rating,score\n" + lines(), "'rating' and 'score'"),
    "numbered columns": ("0,1,2\n" + lines(), "line 1: '0,1,2' could be"),
    "Latin-1": ((lines() + "é,2,3\n").encode("latin-1"), "line 13: the byte 0xe9"),
    "workbook": (b"PK\x03\x04\x14\x00rest", "workbook.*CSV"),
    "empty": ("", "is empty"),
    "header only": (HEADER, "too few ratings"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_a_bad_file_is_refused_by_line_and_value(read, content, message):
    with pytest.raises(DemoError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("columns", "message"),
    [("1 2 4", "'4' does not name"), ("user film 3", "'film' does not"), ("1 user 3", "twice")],
)
def test_wrong_columns_are_refused(read, columns, message):
    with pytest.raises(DemoError, match=message):
        read(HEADER + lines(), columns=columns.split())


def test_reads_grouplens_own_file():
    ratings, how = read_ratings(shared_file("data/movielens/ratings.csv.gz"))
    assert ratings.summary() == "100,836 ratings from 0.5 to 5, by 610 users, of 9,724 items"
    assert how == "separated by commas; user = 'userId', item = 'movieId', rating = 'rating'"
