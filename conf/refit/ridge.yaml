name: ridge
when: after
penalty: null
