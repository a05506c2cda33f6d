top.location.replace(document.currentScript.dataset.url)
