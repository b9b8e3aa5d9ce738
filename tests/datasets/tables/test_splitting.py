"""Features that hold two things: pairs such as 120/80, and values in two units."""

import pytest

from pyro_ehr.errors import DataError, SettingError

CELLS = ["120/80", "95 / 60 (72)", "110", "N/A", "refused"]
WIDE = "stay,time,HR,K,BP\n" + "".join(f"1,{hour},7{hour},,{cell}\n" for hour, cell in enumerate(CELLS))
LONG = "stay,time,feature,value\n" + "".join(f"1,{h},HR,7{h}\n1,{h},bp,{cell}\n" for h, cell in enumerate(CELLS))
UNITS = "stay,time,feature,value,{}\n1,1,T,37,C\n1,2,T,38,c\n1,3,T,99,F\n1,4,T,36,\n1,1,K,4,mM\n"


def values(cohort):
    return cohort.to_frame().groupby("feature")["value"].agg(list).to_dict()


@pytest.mark.parametrize("text", [WIDE, LONG])
def test_pairs_become_two_features(read, text):
    cohort = read(text, pairs={"BP": "SBP/DBP"})
    assert values(cohort) == {"HR": [70, 71, 72, 73, 74], "SBP": [120, 95], "DBP": [80, 60]}
    assert cohort.notes["text values of 'SBP'"] == 2
    assert values(read(text, pairs={"BP": "SBP/DBP"}, features=["DBP"])) == {"DBP": [80, 60]}


@pytest.mark.parametrize("text", [WIDE, LONG])
def test_pairs_that_are_not_split_get_a_hint(read, text):
    assert any("pairs=" in reason for reason in read(text.replace("110", "110/70")).notes)


def test_a_part_joins_a_long_tables_feature_and_is_refused_beside_a_column(read):
    assert values(read(LONG + "1,9,SBP,130\n", pairs={"BP": "SBP/DBP"}))["SBP"] == [120, 95, 130]
    with pytest.raises(DataError, match="more than one column named 'HR'"):
        read(WIDE, pairs={"BP": "HR/DBP"})


@pytest.mark.parametrize("names", ["SBP", "A/A", "A/", "A/B/C", ("A", "B")])
def test_a_pair_needs_two_names(read, names):
    with pytest.raises(SettingError, match="two names"):
        read(WIDE, pairs={"BP": names})


@pytest.mark.parametrize("header", ["unit", "REFERENCE_UNIT", "ResultUnits", "valueuom", "Unit of measure"])
def test_mixed_units_are_refused(read, header):
    with pytest.raises(DataError, match=r"'T' is in 'c' and 'F'.*by_unit=\['T'\]"):
        read(UNITS.format(header))
    assert read(UNITS.format(header), drop=header).units == {}
    assert read(UNITS.format(header), drop="T").units == {"K": "mM"}


def test_two_names_for_one_scale_are_one_unit(read):
    cohort = read("stay,time,feature,value,unit\n1,1,Na,140,mEq/L\n1,2,Na,138,mmol/L\n1,3,Na,135,mEq/L\n1,4,Na,9,n/a\n")
    assert (cohort.units, values(cohort)) == ({"Na": "mEq/L"}, {"Na": [140, 138, 135, 9]})


def test_synonyms_are_one_unit_whatever_their_values(read):
    assert read("stay,time,feature,value,unit\n1,1,HR,60,bpm\n1,2,HR,140,/min\n1,3,HR,65,bpm\n").units == {"HR": "bpm"}
    with pytest.raises(DataError, match="by_unit="):
        read("stay,time,feature,value,unit\n1,1,Ca,2.3,mmol/L\n1,2,Ca,4.6,mEq/L\n")


def test_a_ward_is_no_unit(read):
    assert read("stay,time,feature,value,unit\n1,1,CRP,140,MICU\n2,2,CRP,4,3B\n").units == {}


def test_a_wide_table_may_have_a_column_of_units_for_a_feature(read):
    text = "stay,time,Glucose,Glucose unit\n1,1,90,mg/dL\n"
    assert read(text).units == {"Glucose": "mg/dL"}
    with pytest.raises(DataError, match=r"'mg/dL' and 'mmol/L'; convert"):
        read(text + "1,2,5,mmol/L\n")


def test_a_misnamed_feature_column_is_not_blamed_on_pairs(read):
    with pytest.raises(DataError, match="feature="):
        read(LONG, feature="test", pairs={"BP": "SBP/DBP"})


def test_each_unit_becomes_a_feature(read):
    cohort = read(UNITS.format("unit"), by_unit=["T", "Na"])
    assert values(cohort) == {"K": [4], "T": [36], "T [c]": [37, 38], "T [f]": [99]}
    assert cohort.units == {"K": "mM", "T [c]": "c", "T [f]": "F"}
    assert cohort.notes == {"'Na' is in by_unit= but on no row": 1}
    with pytest.raises(SettingError, match="column of units"):
        read(UNITS.format("ward"), by_unit="T")
