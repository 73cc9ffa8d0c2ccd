from decimal import Decimal

import pytest

from examples.trips.model import Trip
from examples.trips.tripfile import MAX_BYTES, TripFileError, read_trips

HEADER = "id,user,flight,price\n"


def read(tmp_path, content):
    (tmp_path / "trips.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_trips(tmp_path / "trips.csv")


@pytest.mark.parametrize(
    "content",
    [
        HEADER + "007,Zoë,LH400,1250.5",
        "\ufeffid,user,flight,price\r\n007,Zoë,LH400,1250.50\r\n\r\n,,,\r\n",
        "id,user,flight,price\r007,Zoe\u0308,LH400,1250.500000\r",
        "Trips in May\n\nID;User;Flight;Price;\n007;Zoë;LH400;1.250,50 €;\n",
        'price, note, "id", flight, user\n"$1,250.50", "window, please", 007 , LH400, Zoë\n',
        "id\tuser\tflight\tprice\n007\tZoë\tLH400\t1\u00a0250,50\nid\tuser\tflight\tprice\n",
        HEADER + "007,Zoë,LH400,1.2505E+03",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, content) == [Trip("007", "Zoë", "LH400", Decimal("1250.50"))]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "needs a header"),
        ("id,user,price\n", "needs a header"),
        (HEADER, "no trips"),
        (HEADER + "a,ada,LH400,1.250", "line 2: the price '1.250' can be read in two ways"),
        (HEADER + "a,ada,LH400,12,50", "line 2: it has a value under no column"),
        (HEADER + "a,ada,LH400,1250.505", "not a price"),
        (HEADER + "a,ada,LH400,1.250.50", "not a price"),
        (HEADER + "a,ada,LH400,-5", "not a price"),
        (HEADER + "a,ada,LH400,0", "from 0.01"),
        (HEADER + "a,ada,LH400,1E+99", "from 0.01"),
        (HEADER + "a,ada,LH400", "no price"),
        (HEADER + "a,a\0da,LH400,5", "the user must be plain text"),
        (HEADER + 'a,"ada,LH400,5\nb,ada,LH400,5\n', "line 3: unexpected end"),
        (HEADER + "a,ada,LH400,5\n\na,ada,LH400,5", "line 4: the id 'a' is used twice"),
        (HEADER.encode() + b"a,Zo\xeb,LH400,5", "CSV UTF-8"),
        pytest.param("x" * (MAX_BYTES + 1), "larger than", id="too large"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(TripFileError, match=message):
        read(tmp_path, content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(TripFileError, match=r"gone\.csv: No such file"):
        read_trips(tmp_path / "gone.csv")
