#!/bin/bash
# Takes the place of image.sh in an image whose Python comes from conda's packages.
set -e
cd /build

export MAMBA_ROOT_PREFIX=/build/mamba
./micromamba create --no-rc --yes --no-pyc --prefix /opt/space/python --file conda-packages.txt
./micromamba shell activate --no-rc --shell bash --prefix /opt/space/python >> activate.sh
unset MAMBA_ROOT_PREFIX

# Packages' activation scripts are written for a shell that forgives a failure.
activate='. /build/activate.sh || true'
(
    eval "$activate"
    cd /build
    for file in requirements-*.txt; do
        /opt/space/python/bin/python -m pip --disable-pip-version-check --no-cache-dir --no-input \
            install --progress-bar off --no-compile --requirement "$file"
    done
    sh -ex commands.sh
)

# Notebooks made for conda call it, and "command not found" would leave their users guessing.
for program in /opt/space/python/bin/{conda,mamba,micromamba}; do
    [ -e "$program" ] && continue
    cat > "$program" << 'END'
#!/bin/sh
echo "This image has no ${0##*/}. Use %pip install, or add the package to environment.yml" \
    "and build the image again: space-kernels image build NAME --conda environment.yml" >&2
exit 127
END
    chmod +x "$program"
done

# Activating once, here, costs a kernel's start nothing. The build's own variables may hold passwords.
clean=(env -i "PATH=$PATH" HOME=/root LANG=C.UTF-8)
"${clean[@]}" /bin/bash -c "$activate; /usr/bin/env -0 > /opt/space/activated"

# Packing sets every new file's time back, which would make bytecode compiled earlier look stale.
find /opt/space/python -name '*.py' -exec touch -h -d 2020-01-01 {} +
python -m compileall -qq -j 0 /opt/space/python/lib || true  # some packages ship broken samples

# Otherwise every template would spend seconds listing fonts.
"${clean[@]}" python -c 'import matplotlib.font_manager' 2> /dev/null || true

cd /
rm -rf /build /root/.conda /root/.cache/conda /root/.cache/mamba
rm -f /etc/hostname /etc/hosts /etc/resolv.conf /etc/dpkg/dpkg.cfg.d/99mmdebstrap
