# micromamba create -f environment.yml, from a checkout. conda-forge picks a CUDA build where there is a driver.
name: nbkit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - pytorch>=2.10
  - anywidget>=0.9.21
  - av>=18
  - cloudpickle>=3.1
  - cryptography>=42
  - einops>=0.8
  - fsspec>=2024.6
  - imageio>=2.36
  - ipython>=7.34
  - ipywidgets>=7.7.1
  - matplotlib-base>=3.8
  - numpy>=1.26.1
  - nvidia-ml-py>=12.535.77
  - packaging>=24
  - pillow>=11
  - psutil>=5.9.5
  - python-xxhash>=3.4
  - rich>=13.9
  - jupyterlab>=4.2
  - scikit-learn>=1.5
  - tqdm
  - pip
  - pip:
      - --editable .
