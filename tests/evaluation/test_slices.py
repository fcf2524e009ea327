from ranktrace_evaluation.slices import slice_values, sliced


def test_a_list_puts_a_query_in_each_of_its_slices_once():
    found = sliced([("a", {"tag": ["x", "y", "x"]}), ("b", {"tag": "y"})])
    assert found == {"tag": {"x": ["a"], "y": ["a", "b"]}}


def test_a_number_is_one_slice_however_it_is_written():
    assert sliced(enumerate({"year": year} for year in (2024, 2024.0, "2024"))) == {"year": {"2024": [0, 1, 2]}}


def test_a_query_without_a_value_is_in_no_slice():
    assert [slice_values(metadata, "tag") for metadata in ({}, {"tag": None}, {"tag": []})] == [[], [], []]
    assert slice_values({"tag": False}, "tag") == ["false"]
