local token = token_of((open_run('t:' .. A.token)))
local outside = A.take_from ~= cjson.null
local new = {turn = A.turn, status = 'ending', holder = A.holder, nonce = '', deaths = ''}

if token and token.turn >= A.turn then
  if token.turn > A.turn or token.status == 'closed' then return verdict(false) end
  if token.status == 'returnable' and outside then return verdict(false) end
  if is_busy(token) and token.holder ~= A.holder and token.holder ~= A.take_from then
    -- Of two live deliveries of one message, the first to finish wins.
    if token.status == 'ending' or outside then return verdict(false) end
  end
  new.nonce, new.deaths = token.nonce, token.deaths
end

set_token(A.token, token, new)
if outside then put_new('x:' .. A.token .. ':' .. A.turn, '{}') end
A.ids = {}
keep_running()
if #A.ids > 0 then add_ids('', A.ids) end
save_run(true)
return verdict(true, new)
