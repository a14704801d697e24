# Copy it to .github/workflows/robustness.yml. The folder baseline holds the last accepted run:
# make the first with `feint audit model.py:build test.npz --weights model.pt --eps 8/255 --out baseline`,
# and commit it. To gate on a fixed figure instead, drop --warm-start and Compare, and add --fail-under.
name: Robustness
on: [pull_request]
permissions:
  contents: read
jobs:
  audit:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: pip install -r requirements.txt  # which lists Feint
      - name: Audit
        run: >-
          feint audit model.py:build test.npz --weights model.pt --eps 8/255 --out run
          --warm-start baseline --markdown "$GITHUB_STEP_SUMMARY" --junit feint.xml
      - name: Compare
        run: feint compare baseline run --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: feint
          path: run
