name: Test on KVM

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  run:
    name: ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        target: [test, bench-short]
    steps:
      - uses: actions/checkout@v4
      # Without KVM the tests would move into an emulated host, and the figures would mislead.
      - name: Require KVM
        run: grep -qwE 'vmx|svm' /proc/cpuinfo && test -c /dev/kvm
      # The system daemon's tests need root. It fetches the pinned Firecracker.
      - run: sudo env "PATH=$PATH" make ${{ matrix.target }} PYTHON=/usr/bin/python3
      - name: Keep the figures
        if: always()
        uses: actions/upload-artifact@v4
        with:
          name: figures-${{ matrix.target }}
          path: .cache/results/
          include-hidden-files: true
          if-no-files-found: ignore

  first-day:
    name: As an ordinary user, under AppArmor
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: make .venv/product PYTHON=/usr/bin/python3
      - run: .venv/bin/pip install ipykernel
      - run: .venv/bin/space-kernels admin --yes
      # sudo stands in for the new login that the groups need.
      - run: sudo -u "$USER" .venv/bin/space-kernels setup
      - name: Try each feature
        shell: bash
        run: sudo -u "$USER" .venv/bin/space-kernels doctor --full | tee doctor.txt
      - name: Require Firecracker and a network
        run: grep -q 'vmm  *Firecracker' doctor.txt && grep -q '^ok  *try secrets' doctor.txt
      - name: Keep the report
        if: always()
        uses: actions/upload-artifact@v4
        with:
          name: doctor
          path: doctor.txt
