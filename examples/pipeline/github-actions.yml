# Copy to .github/workflows/models.yml.
name: models
on: [push, pull_request]

jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt # with graphopt in it
      - uses: actions/cache@v4
        with:
          path: dist
          key: models-${{ github.sha }}
          restore-keys: models-
      - run: graphopt build
      - if: always()
        run: cat dist/*.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        with:
          name: models
          path: dist
