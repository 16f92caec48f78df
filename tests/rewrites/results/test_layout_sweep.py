"""What the channels_last rewrite admits does work, on this processor and this release of torch."""

import json

from programs import run

from opweave.rewrites.known_layouts import ACTIVATIONS, ARITHMETIC, COPIES, LAYERS, REDUCTIONS


def test_everything_on_the_list_agrees_across_layouts():
    output, _ = run("""
        import json, layout_sweep
        print(json.dumps(layout_sweep.sweep(range(300))))
    """)
    tried = json.loads(output)
    assert set(tried) == {*LAYERS, *COPIES, *ACTIVATIONS, *ARITHMETIC, *REDUCTIONS}
    assert tried["convolution"] > 200
