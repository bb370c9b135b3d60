from itertools import product

from thinning import covering


def test_each_value_of_each_parameter_is_kept_and_little_else():
    cases = list(product("abcde", "abc", "xy"))
    chosen = covering(cases, "0")
    assert [set(values) for values in zip(*chosen, strict=True)] == [set("abcde"), set("abc"), set("xy")]
    assert len(chosen) == 5 and chosen == covering(cases, "0") != covering(cases, "1")


def test_a_plain_list_of_cases_is_kept_whole():
    cases = [(value,) for value in range(20)]
    assert sorted(covering(cases, "0")) == cases
