import dataclasses

from tact_jax.data.sources import load_scenarios
from tact_jax.dialogue.fingerprint import compute_fingerprint


def test_fingerprint_ignores_unicode_normal_form_but_not_accents():
    scenario = load_scenarios("builtin")[0]
    composed, decomposed, unaccented = (
        compute_fingerprint(dataclasses.replace(scenario, judge_situation=text))
        for text in ("A caf\u00e9.", "A cafe\u0301.", "A cafe.")
    )
    assert composed == decomposed != unaccented
