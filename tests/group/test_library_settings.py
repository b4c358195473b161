"""The ranks follow the notebook's plot style and print options."""


def test_the_ranks_follow_a_style_also_before_they_import_matplotlib(fresh_kernel):
    kernel = fresh_kernel
    kernel.run("import nbkit\ngroup = nbkit.start(1, devices='cpu')")
    kernel.run("import matplotlib.pyplot as plt\nplt.style.use('dark_background')")
    kernel.run("%ranks import sys; assert 'matplotlib' not in sys.modules")
    kernel.run("%ranks assert plt.figure().get_facecolor() == (0, 0, 0, 1); plt.rc('font', size=33)")
    kernel.run("plt.rc('figure', facecolor='white'); plt.rcParams['figure.figsize'][0] = 3")
    seen = "%ranks [plt.rcParams[name] for name in ('figure.facecolor', 'figure.figsize', 'font.size')]"
    assert kernel.run(seen).text == "['white', [3.0, 4.8], 33.0]\n"


def test_the_ranks_follow_numpys_print_options(group):
    import numpy as np

    with np.printoptions(precision=2):
        assert group.run(lambda: str(np.array([1 / 3]))) == ["[0.33]"] * 2
    assert group.run(lambda: str(np.array([1 / 3]))) == ["[0.33333333]"] * 2


def test_the_ranks_follow_pandas_options(group):
    import pandas as pd

    def text():
        return pd.Series([1 / 3]).to_string()

    with pd.option_context("display.float_format", lambda value: f"<{value:.1f}>"):
        assert all("<0.3>" in each for each in group.run(text))
    assert all("0.333333" in each for each in group.run(text))
